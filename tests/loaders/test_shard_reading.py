import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from molmo_assets import MolmoAssetsError, ShardDataset
from molmo_assets.core.errors import UsageError
from molmo_assets.io import tars
from molmo_assets.io.storage import Location
from tests.support import truth
from tests.support.commands import TWO_CAMERAS, convert
from tests.support.s3 import s3  # noqa: F401
from tests.support.shards import keys, names, write_set, write_tar, write_tree, write_wdinfo
from tests.support.truth import SHOULDER, STORED, WRIST
from tests.support.windows import read_windows

PLACES = [truth.WRIST_PLACE, truth.SHOULDER_PLACE]
WINDOWS = ["--buffer", "19s15pf2_pad", "--horizon", 4, "--samples-per-file", 3]


@pytest.fixture(scope="module")
def exports(house, tmp_path_factory):
    """Moved since they were made, so that every wdinfo's root is wrong."""
    made = tmp_path_factory.mktemp("exports") / "made"
    convert(house, made / "cosmos", "cosmos", *TWO_CAMERAS, "--depth", "--group-by", "robot")
    convert(house, made / "pickled", "webdataset", *TWO_CAMERAS, *WINDOWS, "--group-by", "robot")
    convert(house, made / "lowdim", "webdataset", *TWO_CAMERAS, *WINDOWS, "--lowdim")
    return made.rename(made.with_name("moved"))


def test_a_cosmos_sample_has_its_own_frames_actions_cameras_and_depth(exports, house):
    samples = {sample["metas"]["camera"]: sample for sample in ShardDataset(exports / "cosmos")}
    for camera, place in zip((WRIST, SHOULDER), PLACES, strict=True):
        sample = samples[camera]
        np.testing.assert_array_equal(sample["video"], truth.decode(STORED[5].video(house, camera)), strict=True)
        assert [truth.read_mark(frame) for frame in sample["video"]] == [(5, place, t) for t in range(58)]
        np.testing.assert_array_equal(sample["action"], STORED[5].actions(house).astype("f4"), strict=True)
        poses = [truth.pose_matrix(*line[4:]) for line in sample["camera"]]
        assert np.median(truth.landmark_errors(sample["video"], poses, sample["camera"][:, :4])) < 0.8
    assert [truth.read_mark(frame, 0.3)[2] for frame in samples[WRIST]["depth"]] == list(range(58))
    assert "depth" not in samples[SHOULDER]


def test_any_level_of_an_export_is_a_root(exports, caplog):
    def cameras(root, wanted=("metas",)):
        return [sample["metas"]["camera"] for sample in ShardDataset(root, keys=wanted)]

    group = exports / "cosmos/franka"
    assert cameras(group) == cameras(f"file://{exports}/cosmos/export.json") == [SHOULDER, WRIST]
    assert cameras(group / "aspect_ratio_16_9") == cameras(str(group / "aspect_ratio_16_9/wdinfo.json")) == [SHOULDER]
    assert cameras(group, ["metas", "depth"]) == [WRIST]
    assert "aspect_ratio_16_9 is left out" in caplog.text
    assert len(ShardDataset(exports / "pickled/franka")) == 4
    with pytest.raises(UsageError, match="it holds cosmos, lowdim, pickled"):
        ShardDataset(exports)


def test_an_export_that_lost_a_key_is_refused(exports, tmp_path):
    shutil.rmtree(shutil.copytree(exports / "cosmos", tmp_path / "copy") / "franka/aspect_ratio_16_9/action")
    with pytest.raises(UsageError, match="no tars for the key 'action'"):
        ShardDataset(tmp_path / "copy")


@pytest.mark.parametrize("name", ["pickled", "lowdim"])
def test_a_window_is_arrays_in_which_each_frame_sits_with_its_own_action_and_pose(exports, house, name):
    samples, actions = list(ShardDataset(exports / name)), STORED[5].actions(house).astype("f4")
    assert [sample["timestep"][0, 0] for sample in samples] == [-2, 13, 28, 43]
    for sample in samples:
        times = sample["timestep"][0, 0] + np.arange(20)
        real = times.clip(0, 55)
        assert (sample["rgb"].shape, sample["rgb"].dtype) == ((2, 20, 106, 188, 3), np.uint8)
        for cam, camera in enumerate((WRIST, SHOULDER)):
            assert [truth.read_mark(frame) for frame in sample["rgb"][cam]] == [(5, PLACES[cam], t) for t in real]
            stored = STORED[5].array(house, f"obs/sensor_param/{camera}/extrinsic_cv")
            np.testing.assert_allclose(sample["pose"][cam, :, :3], stored[real], atol=1e-5)
            np.testing.assert_array_equal(sample["is_pad"][cam], times != real)
        rows = times[:, None] + np.arange(4)
        np.testing.assert_array_equal(sample["action"], actions[rows.clip(0, 55)], strict=True)
        np.testing.assert_array_equal(sample["action_is_pad"], rows != rows.clip(0, 55))
        assert sample["language"] == "Pick up the mug and put it in the bowl"
    chosen = next(iter(ShardDataset(exports / name, keys=["action", "pose"])))
    assert [key for key in chosen if not key.startswith("__")] == ["action", "pose"]
    with pytest.raises(UsageError, match=r"has no key 'rbg'. Did you mean 'rgb'"):
        list(ShardDataset(exports / name, keys=["rbg"], on_error="skip"))


def test_a_windows_depth_is_that_of_its_frames(house, tmp_path):
    convert(house, tmp_path, "webdataset", "--cameras", WRIST, "--depth", "--buffer", "4s40")
    marks = [[truth.read_mark(frame, 0.3)[::2] for frame in sample["depth"][0]] for sample in ShardDataset(tmp_path)]
    # Serial 4's short video is another camera's.
    assert marks == [[(serial, start + t) for t in range(5)] for serial in (4, 5) for start in (0, 40)]


def test_pictures_are_those_that_other_readers_see_and_can_stay_undecoded(exports):
    theirs = read_windows(exports / "lowdim")[1]["rgb"][15, 1]
    ours = list(ShardDataset(exports / "lowdim", keys=["rgb"]))[1]["rgb"][1, 2]
    assert np.abs(ours - np.asarray(Image.open(io.BytesIO(theirs))).astype(int)).max() <= 2
    assert list(ShardDataset(exports / "lowdim", decoders={".jpg": bytes}))[1]["rgb"][1][2] == theirs


def saved(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def decoded(folder, name, content, **options):
    write_tar(folder / "thing/0.tar", [(name, content)])
    (sample,) = ShardDataset(write_wdinfo(folder, ["0.tar"]), **options)
    return sample["thing"]


def test_built_in_and_custom_decoders(tmp_path):
    array = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    for picture in (array, array[..., 0], array[..., 0].astype(np.uint16) * 999):
        content = saved(Image.fromarray(picture).save, "png")
        np.testing.assert_array_equal(decoded(tmp_path, "a.png", content), picture, strict=True)
    turned = decoded(tmp_path, "a.npy", saved(np.save, array.T))
    assert turned.flags.writeable and np.array_equal(turned, array.T)
    both = decoded(tmp_path, "a.npz", saved(np.savez_compressed, one=array, other=np.zeros((0, 2))))
    assert (both["one"].tolist(), both["other"].shape) == (array.tolist(), (0, 2))
    for protocol in (2, 4, 5):
        value = decoded(tmp_path, "a.pkl", pickle.dumps({"x": [array, np.float32(2)]}, protocol))["x"]
        assert (type(value[0]), value[0].tolist(), value[1]) == (np.ndarray, array.tolist(), 2)
    assert decoded(tmp_path, "a.bin", b"12") == b"12"
    assert decoded(tmp_path, "a.bin", b"12", decoders={".bin": int}) == 12
    assert decoded(tmp_path, "a.txt", b"12", decoders={".txt": int, "thing": len}) == 2


def test_a_pickle_that_names_anything_else_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    wrapped = saved(np.savez, data=np.array({"a": MakesAFolder()}, dtype=object))
    for name, content in (("a.npz", wrapped), ("a.pkl", pickle.dumps(MakesAFolder()))):
        with pytest.raises(MolmoAssetsError, match="mkdir is not on the allow-list"):
            decoded(tmp_path, name, content)
    assert not (tmp_path / "made").exists()


@given(
    st.lists(
        st.tuples(st.from_regex(r"([aé]{1,60}/)?[b. ]{0,40}c", fullmatch=True), st.binary(max_size=1100)), max_size=5
    ),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]),
)
def test_tars_of_every_dialect_are_read(tmp_path_factory, members, format):
    path = tmp_path_factory.getbasetemp() / "dialect.tar"
    write_tar(path, members, format)
    tar = tars.open_tar(Location.of(path))
    assert [(each.name, tar.read(each.offset, each.size)) for each in tars.members(tar)] == members
    tar.rest()


def test_a_foreign_set_is_found_through_its_root_and_keys_may_hold_dots(tmp_path):
    for key in ("text", "metas"):
        write_tree(tmp_path / "data", key, "0.tar", ["v1.0", "v1.1"])
    assert keys(ShardDataset(write_wdinfo(tmp_path / "lists", ["0.tar"], tmp_path / "data"))) == ["v1.0", "v1.1"]
    with pytest.raises(MolmoAssetsError, match="is neither beside it nor in"):
        ShardDataset(write_wdinfo(tmp_path / "lists", ["0.tar"], tmp_path / "gone"))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def spoil(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


FAULTS = {
    "swapped": (lambda f: write_tree(f, "text", "part/0.tar", ["s0", "s2", "s1", "s3"]), "mispaired", {1, 2}),
    "one tar short": (lambda f: write_tree(f, "text", "part/0.tar", names(3)), "text has none", {3}),
    "counted tar short": (lambda f: write_tree(f, "metas", "part/0.tar", names(3)), "mispaired", {3}),
    "counted tar empty": (lambda f: write_tree(f, "metas", "part/1.tar", []), "metas has none", {4, 5, 6}),
    "cut in a member": (lambda f: cut(f / "text/part/1.tar", 1537), "cut off", {5, 6}),
    "cut at a header": (lambda f: cut(f / "metas/part/1.tar", 2048), "cut off", {6}),
    "header": (lambda f: spoil(f / "text/part/1.tar", b"s5.txt", b"s9.txt"), "damaged header", {5, 6}),
    "content": (lambda f: spoil(f / "metas/part/0.tar", b'"s2"}', b'"s2"]'), "s2 cannot be decoded", {2}),
    "missing": (lambda f: (f / "text/part/0.tar").unlink(), "does not exist", {0, 1, 2, 3}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_raises_or_is_skipped_and_counted_also_across_a_resume(tmp_path, fault):
    damage, words, lost = FAULTS[fault]
    damage(write_set(tmp_path, [4, 3, 2]))
    with pytest.raises(MolmoAssetsError, match=f"{tmp_path}.*{words}.*on_error='skip'"):
        list(ShardDataset(tmp_path))
    dataset, resumed = (ShardDataset(tmp_path, on_error="skip", shuffle=3) for _ in range(2))
    samples = list(dataset)
    assert sorted(keys(samples)) == [f"s{n}" for n in range(9) if n not in lost]
    assert all(sample["text"] == sample["metas"]["of"] for sample in samples)
    assert dataset.skipped == len(lost)
    for done in range(1, len(samples)):
        dataset.set_epoch(0)
        list(islice(dataset, done))
        resumed.load_state_dict(dataset.state_dict())
        assert (list(resumed), resumed.skipped) == (samples[done:], len(lost))


def test_damaged_windows_and_videos_are_not_passed_off_as_whole(exports, tmp_path):
    first = sorted(shutil.copytree(exports / "lowdim", tmp_path / "windows").glob("*.tar"))[0]
    with tarfile.open(first) as tar:
        members = [(entry.name, tar.extractfile(entry).read()) for entry in tar]
    whole = keys(ShardDataset(first.parent))
    for kept, survivors in ((members[1:], whole[1:]), (members[: len(members) // 2], [whole[0], whole[3]])):
        write_tar(first, kept)
        dataset = ShardDataset(first.parent, on_error="skip")
        assert (keys(dataset), dataset.skipped) == (survivors, 4 - len(survivors))
    video = next(iter(ShardDataset(exports / "cosmos", decoders={"video": bytes})))["video"]
    middle = len(video) // 2
    with pytest.raises(MolmoAssetsError, match="damaged"):
        decoded(tmp_path / "clip", "a.mp4", video[:middle] + bytes(600) + video[middle + 600 :])


def test_a_tar_that_is_replaced_in_mid_read_is_never_read_at_its_old_offsets(tmp_path):
    samples = iter(ShardDataset(write_set(tmp_path, [4]), on_error="skip"))
    next(samples)
    write_tree(tmp_path, "text", "new.tar", names(4))
    (tmp_path / "text/new.tar").replace(tmp_path / "text/part/0.tar")
    with pytest.raises(MolmoAssetsError, match="was replaced"):
        next(samples)


def test_each_root_has_its_own_keys_endpoint_and_credentials(s3, tmp_path, monkeypatch):  # noqa: F811
    s3.put_folder(write_set(tmp_path / "a", [3, 2], "a"), "sets/a")
    s3.put_folder(write_wdinfo(tmp_path / "list", ["part/0.tar", "part/1.tar"], "sets/a"), "lists")
    s3.requests.clear()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    credentials = {"key": "own-key-id", "secret": "own-secret"}
    remote = {"path": f"{s3.url}/lists", "keys": ["metas"], "endpoint": s3.endpoint, "credentials": credentials}
    dataset = ShardDataset([remote, write_set(tmp_path / "b", [2], "b")], keys=["text"])
    samples = list(dataset)
    assert [sample.get("metas", {}).get("of") for sample in samples] == [*names(5, "a"), None, None]
    assert [sample.get("text") for sample in samples] == [None] * 5 + names(2, "b")
    assert {request.key_id for request in s3.requests} == {"own-key-id"}
    s3.fault = lambda _: 403
    with pytest.raises(MolmoAssetsError, match="refuses access") as refusal:
        list(dataset)
    assert "own-" not in f"{refusal.value} {vars(dataset)} {samples} {json.dumps(dataset.state_dict())}"


def test_faults_of_the_store_are_retried_and_never_counted_as_damage(s3, exports, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tars, "_READ_AHEAD", 100_000)
    s3.put_folder(exports / "lowdim", "windows")
    s3.fault = lambda _: (500, None, 503, None, None, None, None)[len(s3.requests) % 7]
    dataset = ShardDataset(f"{s3.url}/windows", shuffle=4, on_error="skip")
    np.testing.assert_equal(
        *([s | {"__url__": ""} for s in each] for each in (dataset, ShardDataset(exports / "lowdim", shuffle=4)))
    )
    for fault in (503, "ignore range"):
        s3.fault = lambda _, fault=fault: fault
        with pytest.raises(MolmoAssetsError, match="gave up after 7 tries"):
            list(dataset)
    assert dataset.skipped == 0


def test_it_works_without_torch_and_says_which_extra_s3_needs(tmp_path):
    code = f"""
import sys
sys.modules["torch"] = sys.modules["s3fs"] = None
from molmo_assets import ShardDataset
print(len(list(ShardDataset({str(write_set(tmp_path, [3]))!r}))))
ShardDataset("s3://bucket/set")
"""
    environment = os.environ | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.stdout == "3\n"
    assert "pip install 'molmo-assets[s3]'" in done.stderr


def test_the_manuals_first_example_runs(exports, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/loaders.md").read_text()
    split = shutil.copytree(exports / "pickled", tmp_path / "molmo-home/exports/demo/webdataset/train")
    page = page.replace("franka-pick_and_place", next(split.glob("franka*")).name)  # The demo groups by task too.
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    assert "(2, 20, 106, 188, 3) (20, 4, 8)" in capsys.readouterr().out
