import pickle
import shutil

import numpy as np
import pytest

from molmo_assets.core.errors import UsageError
from molmo_assets.sources.radym.episodes import read_clip
from molmo_assets.sources.radym.layout import clip_at, find_clips
from tests.support import truth
from tests.support.radym import GOOD, HEIGHT, WIDTH, Marked, png, replace_member, write_collection

ALONE = Marked(4, "val/phone", None, named="clip1")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = write_collection(tmp_path_factory.mktemp("radym"))
    ALONE.write(folder, ["rgb", "pose", "intrinsics"])
    return folder


def test_clips_come_in_order_and_one_key_in_three_trees_is_three_episodes(root):
    clips = list(find_clips(root))
    assert [(clip.name, list(clip.views), clip.episode_key.split) for clip in clips] == [
        ("drives/night/views/clip1", ["0", "1"], "train"),
        ("val/phone/rgb/clip1", ["0"], "val"),
        ("views/clip1", ["0", "1"], "train"),
        ("views/take.2", ["0", "1"], "train"),
    ]
    assert len({clip.episode_key.id for clip in clips}) == 4


@pytest.mark.parametrize("folder", ["", "views", "views/1", "val/phone"])
def test_a_clip_is_rebuilt_from_its_name_or_a_pickle(root, folder):
    clips = list(find_clips(root / folder))
    assert clips
    assert {clip_at(root / folder, clip.name) for clip in clips} == set(pickle.loads(pickle.dumps(clips)))


def test_a_view_given_as_the_root_keeps_its_number(root):
    assert [clip.views for clip in find_clips(root / "views/1")] == [{"1": root / "views/1"}] * 2


def test_moving_a_collection_keeps_its_episode_ids(root, tmp_path):
    moved = shutil.copytree(root, tmp_path / "elsewhere")
    assert [clip.episode_key for clip in find_clips(moved)] == [clip.episode_key for clip in find_clips(root)]


def test_padded_numbers_are_not_views_and_a_looping_link_ends(tmp_path):
    for name in ("000/rgb/a.mp4", "001/rgb/a.mp4", "v/2/rgb/b.mp4", "v/10/rgb/c.mp4", "v/7/notes/d.mp4"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "v/loop").symlink_to(tmp_path)
    assert [(clip.name, list(clip.views)) for clip in find_clips(tmp_path)] == [
        ("000/rgb/a", ["0"]),
        ("001/rgb/a", ["0"]),
        ("v/b", ["2", "10"]),
        ("v/c", ["2", "10"]),
    ]
    with pytest.raises(UsageError, match="absent is not a folder"):
        find_clips(tmp_path / "absent")


def test_a_clip_lists_the_files_that_its_episode_is_read_from(root):
    assert clip_at(root, ALONE.name).files() == [ALONE.path(root, field) for field in ("rgb", "pose", "intrinsics")]
    assert len(clip_at(root, GOOD[1].name).files()) == 14


@pytest.mark.parametrize("marked", GOOD)
def test_an_episode_has_every_views_own_values(root, marked):
    episode = pickle.loads(pickle.dumps(read_clip(clip_at(root, marked.name))))
    assert (episode.robot, len(episode), episode.scene.instruction) == ("unknown", marked.steps, marked.caption)
    assert (episode.scene.fps, episode.states, episode.actions) == (pytest.approx(12), {}, {})
    assert list(episode.cameras) == ["0", "1"]
    for view, camera in enumerate(episode.cameras.values()):
        frames, intrinsics = truth.decode(camera.video), camera.intrinsics_for(WIDTH, HEIGHT)
        assert truth.read_mark(frames[9]) == (marked.serial, view, 9)
        assert intrinsics[9].tolist() == marked.intrinsics(view, 9).tolist()
        assert max(truth.landmark_errors(frames, camera.camera_from_world(), intrinsics)) < 0.6
        assert np.array_equal(camera.masks(9), marked.mask(view, 9))
        assert np.array_equal(camera.flow(9), marked.flow(view, 9))
        assert camera.has_depth
        assert np.array_equal(camera.depths(9), np.nan_to_num(marked.depth(view, 9), posinf=0))


def test_fields_that_a_clip_lacks_are_not_invented(root):
    episode = read_clip(clip_at(root, ALONE.name))
    camera = episode.cameras["0"]
    assert (camera.masks, camera.flow, camera.has_depth, episode.scene.instruction) == (None, None, False, None)


def test_flow_may_start_at_frame_one_and_a_grey_mask_may_be_stored_in_colour(tmp_path):
    marked = Marked(1, views=None).write(tmp_path)
    marked.write_field(tmp_path, "flow", frames=range(1, marked.steps))
    replace_member(marked.path(tmp_path, "mask"), "00002.png", png(np.dstack([marked.mask(0, 2)] * 3)))
    camera = read_clip(next(find_clips(tmp_path))).cameras["0"]
    assert np.array_equal(camera.flow(0), np.zeros((HEIGHT, WIDTH, 2)))
    assert np.array_equal(camera.flow(1), marked.flow(0, 1))
    assert np.array_equal(camera.masks(2), marked.mask(0, 2))
