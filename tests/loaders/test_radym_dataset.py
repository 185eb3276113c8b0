import multiprocessing
import os
import pickle
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.loaders.radym import RadymDataset
from tests.support import radym, truth
from tests.support.commands import convert
from tests.support.radym import GOOD, Marked, read_quarters, write_collection

ONE, TWO, _ = GOOD
EVERYTHING = ["rgb", "world_from_camera", "camera_from_world", "intrinsics", "depth", "mask", "flow", "object_info"]
needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="open files are counted in /proc")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("radym"))


@pytest.fixture
def views(root, tmp_path):
    return shutil.copytree(root / "views", tmp_path / "views")


def marks(sample):
    return [truth.read_mark(picture) for picture in sample["rgb"]]


def test_every_field_belongs_to_the_frames_asked_for(root):
    dataset, frames = RadymDataset(root), [22, 3, 11, 3, 0, 10]
    assert (len(dataset), dataset.num_videos(), dataset.num_views(2), dataset.num_frames(2, 1)) == (3, 3, 2, 23)
    sample = dataset.read(2, np.array(frames), 1, [*EVERYTHING, "caption"])
    assert (sample["__key__"], sample["view"], sample["frames"].tolist()) == ("take.2", 1, frames)
    assert np.array_equal(sample["rgb"], np.array(truth.decode(TWO.path(root, "rgb", 1)))[frames])
    assert marks(sample) == [(2, 1, frame) for frame in frames]
    for field in ("world_from_camera", "intrinsics", "depth", "mask", "flow"):
        assert sample[field].dtype == (np.uint8 if field == "mask" else np.float32)
        np.testing.assert_allclose(sample[field], [getattr(TWO, field)(1, frame) for frame in frames], rtol=1e-6)
    assert max(truth.landmark_errors(sample["rgb"], sample["camera_from_world"], sample["intrinsics"])) < 0.6
    assert sample["object_info"] == [{"ball": [2, 1, frame]} for frame in frames]
    assert sample["caption"] == TWO.caption + "\n"


@pytest.mark.parametrize(
    ("folder", "options", "first_marks", "numbers"),
    [
        ("", {}, [(3, 0), (1, 0), (2, 0)], [0, 1]),
        ("views", {"num_views": 1}, [(1, 0), (2, 0)], [0]),
        ("views", {"start_view_idx": 1}, [(1, 1), (2, 1)], [1]),
        ("views", {"num_views": -1}, [(1, 0), (2, 0), (1, 1), (2, 1)], [0]),
        ("views/0", {}, [(1, 0), (2, 0)], [0]),
        ("views/1", {}, [(1, 1), (2, 1)], [1]),
        ("views/0", {"num_views": 2}, [(1, 0), (2, 0)], [0, 1]),
        ("views/0", {"num_views": 1, "start_view_idx": 1}, [(1, 1), (2, 1)], [1]),
    ],
)
def test_the_root_and_the_view_arguments_choose_the_videos(root, folder, options, first_marks, numbers):
    dataset = RadymDataset(root / folder, window=1, **options)
    assert [marks(sample)[0][:2] for sample in dataset] == first_marks
    assert dataset.views(0) == numbers
    assert [marks(dataset.read(0, [5], view))[0][1:] for view in numbers] == [(view, 5) for view in numbers]


@pytest.fixture(scope="module")
def export(house, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "out"
    convert(house, folder, "radym", "--cameras", truth.WRIST, truth.SHOULDER, "--depth")
    return folder


def test_the_manuals_example_runs(export, monkeypatch, capsys):
    monkeypatch.chdir(export.parent)
    page = (Path(__file__).parents[2] / "docs/radym.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert capsys.readouterr().out.splitlines() == ["(3, 106, 188)", "(8, 106, 188, 3)"]


def test_our_own_export_reads_back(export):
    dataset, frames = RadymDataset(export), [40, 2, 17]
    assert marks(dataset.read(0, frames, 1)) == [(5, truth.SHOULDER_PLACE, frame) for frame in frames]
    wrist = dataset.read(0, frames, 0, ["depth", "object_info"])
    assert [truth.read_mark(depth, 0.3) for depth in wrist["depth"]] == [(5, truth.WRIST_PLACE, f) for f in frames]
    assert "pickup_obj" in wrist["object_info"][0]


def test_windows_are_seeded_and_reach_both_ends(root):
    def starts(seed):
        dataset, found = RadymDataset(root, window=4, frame_stride=4, seed=seed, fields="mask"), []
        for epoch in range(12):
            dataset.set_epoch(epoch)
            sample = dataset[1]
            found.append(start := sample["frames"][0])
            assert [read_quarters(mask) for mask in sample["mask"]] == [(1, 0, start + 4 * i) for i in range(4)]
        return found

    assert starts(0) == starts(0) != starts(1)
    assert set(starts(0)) == {0, 1}
    assert marks(RadymDataset(root, frame_stride=10)[-1]) == [(2, 0, 0), (2, 0, 10), (2, 0, 20)]


@pytest.mark.parametrize(
    ("lines", "serials"),
    [("take.2\n\nabsent\n", [2]), (" take.2.mp4\r\nclip1.mp4", [3, 1, 2]), ("views/clip1", [1])],
)
def test_a_filter_list_takes_keys_file_names_and_paths(root, tmp_path, lines, serials):
    (tmp_path / "list.txt").write_text(lines)
    for given in (tmp_path / "list.txt", os.path.relpath(tmp_path / "list.txt", root)):
        assert [marks(sample)[0][0] for sample in RadymDataset(root, filter_list_path=given, window=1)] == serials


@pytest.mark.parametrize("numbers", [(0, 1), None])
def test_depth_and_cameras_may_lie_elsewhere(tmp_path, numbers):
    Marked(1, "clips", numbers).write(tmp_path)
    other = Marked(7, "other", numbers, named="clip1").write(tmp_path, ["pose", "intrinsics", "depth"])
    for folder in list(tmp_path.glob("other/**/depth")):
        folder.rename(folder.with_name("metric"))
    view, apart = max(numbers or [0]), tmp_path / "other"
    dataset = RadymDataset(tmp_path / "clips", depth_path=apart, depth_folder="metric", camera_path=str(apart))
    sample = dataset.read(0, [4], view, EVERYTHING)
    assert marks(sample) == [(1, view, 4)]
    for field in ("depth", "intrinsics", "world_from_camera"):
        np.testing.assert_allclose(sample[field][0], getattr(other, field)(view, 4), rtol=1e-6)


def test_custom_folders_hold_videos_or_tables(views):
    for folder in ("map", "lens"):
        (views / "0" / folder).mkdir()
    radym.write_mp4(views / "0/map/clip1.mp4", [Marked(9).picture(0, frame) for frame in range(14)])
    np.savez(views / "0/lens/clip1.npz", inds=np.arange(14), data=np.arange(14 * 11).reshape(14, 11))
    dataset = RadymDataset(views, custom_folders=["map", "lens"], custom_fields=["hdmap", "ftheta_intrinsic"])
    sample = dataset.read(0, [12, 1])
    assert [truth.read_mark(picture) for picture in sample["hdmap"]] == [(9, 0, 12), (9, 0, 1)]
    assert sample["ftheta_intrinsic"].tolist() == [list(range(132, 143)), list(range(11, 22))]
    with pytest.raises(MolmoAssetsError, match=r"Neither .*0/map/take\.2\.mp4 nor"):
        dataset[1]


def test_sparse_tables_give_their_frames_and_no_neighbour(views):
    ONE.write_field(views.parent, "intrinsics", 0, [8, 0, 4])
    dataset = RadymDataset(views, fields="intrinsics")
    assert dataset.read(0, [4, 8, 4])["intrinsics"][:, 0].tolist() == [114, 118, 114]
    for frame in (5, 9):
        with pytest.raises(MolmoAssetsError, match=rf"intrinsics/clip1\.npz has no row for frame {frame}"):
            dataset.read(0, [0, frame])


def test_masks_keep_their_stored_labels(views):
    labels = ONE.mask(0, 3)
    with_palette = Image.fromarray(labels)
    with_palette.putpalette(list(range(255, -1, -1)) * 3)
    stored = [with_palette, labels.astype("u2") * 257, labels > 2, np.dstack([labels, labels // 2, labels // 3])]
    for frame, picture in enumerate(stored):
        radym.replace_member(ONE.path(views.parent, "mask"), f"{frame:05d}.png", radym.png(picture))
    dataset = RadymDataset(views, fields="mask")
    for frame, expected in enumerate([labels, stored[1], stored[2] * 255, stored[3]]):
        assert np.array_equal(dataset.read(0, [frame])["mask"][0], expected)
    with pytest.raises(MolmoAssetsError, match="changes its size or type of picture at frame 1"):
        dataset.read(0, [0, 1])


def test_depth_may_be_stored_in_full_floats(views):
    depth = np.full((4, 6), 1.2345678, np.float32)
    radym.replace_member(ONE.path(views.parent, "depth"), "00000.exr", radym.exr(Z=depth))
    assert np.array_equal(RadymDataset(views).read(0, [0], fields="depth")["depth"], [depth])


@pytest.mark.parametrize("field", ["rgb", "pose", "intrinsics", "depth", "mask", "flow", "object_info", "caption"])
def test_a_missing_or_damaged_file_is_named(views, field):
    path = ONE.path(views.parent, field, 1)
    dataset = RadymDataset(views, fields=[*EVERYTHING, "caption"])
    path.write_bytes(b"\xff" * 9 if field == "caption" else path.read_bytes()[:300])
    with pytest.raises(MolmoAssetsError, match=re.escape(f"{path} is cut off or damaged")):
        dataset.read(0, [1], 1)
    path.unlink()
    with pytest.raises(MolmoAssetsError, match=re.escape(f"{path} does not exist")):
        dataset.read(0, [1], 1)


@pytest.mark.parametrize(
    ("folder", "options", "words"),
    [
        ("absent", {}, "absent does not exist"),
        ("views/0/pose", {}, "holds no rgb/<key>.mp4"),
        ("views", {"num_views": 3}, "has no view 2, only [0, 1]"),
        ("views/0", {"start_view_idx": 1}, "is not view 1"),
        ("", {"num_views": 0}, "num_views must be a whole number"),
        ("", {"window": 0}, "window must be a whole number"),
        ("", {"fields": ["rbg"]}, "Did you mean 'rgb'"),
        ("", {"custom_folders": ["a", "b"], "custom_fields": ["hdmap"]}, "a new name to each"),
        ("", {"custom_folders": ["a"], "custom_fields": ["rgb"]}, "a new name to each"),
        ("", {"filter_list_path": "absent.txt"}, "absent.txt does not exist"),
        ("", {"filter_list_path": "views/0/caption/clip1.txt"}, "names none of the 3 videos"),
        ("", {"depth_path": "depths"}, "cannot tell drives/night/views/clip1 and views/clip1 apart"),
    ],
)
def test_wrong_arguments_are_explained(root, folder, options, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        RadymDataset(root / folder, **options)


def test_wrong_requests_are_explained(root):
    dataset = RadymDataset(root, window=15)
    for request, words in [
        *(({"frames": frames}, "whole numbers from 0 up") for frames in ([], [-1], [1.5], 3)),
        ({"frames": [14]}, "views/0/rgb/clip1.mp4 has 14 frames, so no frame 14"),
        ({"frames": [14], "fields": "depth"}, "depth/clip1.zip has no 00014.exr"),
        ({"view": 2}, "has no view 2"),
    ]:
        with pytest.raises(MolmoAssetsError, match=re.escape(words)):
            dataset.read(1, **request)
    with pytest.raises(MolmoAssetsError, match="views/clip1 has 14 frames, but a window spans 15"):
        dataset[1]
    with pytest.raises(IndexError):
        dataset[3]


def test_latents_without_torch_say_what_to_install(views, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (views / "0/latent").mkdir()
    (views / "0/latent/clip1.pkl").touch()
    with pytest.raises(UsageError, match="Install torch"):
        RadymDataset(views).read(0, fields="latent")


@needs_proc
def test_no_more_files_stay_open_than_allowed(views):
    def open_files():
        count = 0
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                count += descriptor.readlink().is_relative_to(views)
        return count

    dataset = RadymDataset(views, num_views=-1, fields=EVERYTHING, window=1, max_open_files=3)
    assert [open_files() for _ in dataset] == [3] * 4
    dataset.close()
    assert open_files() == 0


def read_many(dataset, rounds=150):
    for count in range(rounds):
        video, frame = count % 2, count * 5 % 14
        assert read_quarters(dataset.read(video, [frame], 1, "mask")["mask"][0]) == (video + 1, 1, frame)
    assert marks(dataset.read(1, [13], 1)) == [(2, 1, 13)]


@needs_proc
def test_a_forked_child_leaves_its_parents_files_alone(root):
    def positions():
        own = (path for path in Path("/proc/self/fd").iterdir() if path.resolve().is_relative_to(root))
        return [os.lseek(int(path.name), 0, os.SEEK_CUR) for path in own]

    dataset = RadymDataset(root / "views")
    dataset.read(1, [0], 1, ["depth", "mask", "rgb"])
    before = positions()
    child = multiprocessing.get_context("fork").Process(target=dataset.read, args=(1, [22], 1, ["depth", "rgb"]))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert positions() == before != []
    read_many(pickle.loads(pickle.dumps(dataset)), 4)


def test_threads_may_share_a_data_set_while_it_evicts(root):
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(read_many, [RadymDataset(root / "views", max_open_files=1)] * 3))) == 3
