import shutil

import numpy as np
import pytest

from molmo_assets.sources.radym.checks import judge_clip
from molmo_assets.sources.radym.layout import clip_at, find_clips
from molmo_assets.validation.checks import Rules
from tests.support.radym import (
    BROKEN,
    GOOD,
    Marked,
    change_rows,
    exr,
    png,
    punch_hole,
    replace_member,
    write_collection,
    write_mp4,
)

CLIP = Marked(1)


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("radym"), broken=True)


@pytest.fixture
def root(collection, tmp_path):
    return shutil.copytree(collection, tmp_path / "copy", ignore=shutil.ignore_patterns("clip1?.*", "take*", "drives"))


def judged(root, **rules):
    return judge_clip(clip_at(root, CLIP.name), Rules(**rules))


def cut(path):
    path.write_bytes(path.read_bytes()[:200])


def test_each_clip_of_a_collection_gets_its_reason(collection):
    verdicts = {clip.name: judge_clip(clip, Rules()) for clip in find_clips(collection)}
    reasons = {clip.name: reason for clip, reason in (dict.fromkeys(GOOD) | BROKEN).items()}
    assert {name: verdict.reason for name, verdict in verdicts.items()} == reasons
    good, bad = verdicts["views/take.2"], verdicts["views/clip12"]
    assert (good.robot, good.steps, good.cameras, good.scene.instruction) == (
        "unknown",
        23,
        ("0", "1"),
        GOOD[1].caption,
    )
    assert (bad.steps, bad.detail) == (14, "views/clip12: views/1/pose/clip12.npz holds a value that is not finite.")


def test_faults_in_a_view_that_is_not_chosen_do_not_count(collection):
    assert [judge_clip(clip, Rules(cameras={"*": ("0",)})).reason for clip in find_clips(collection)] == [None] * 8


@pytest.mark.parametrize(
    ("field", "damage", "reason"),
    [
        ("rgb", cut, "video_unreadable"),
        ("rgb", lambda path: path.write_bytes(b""), "video_unreadable"),
        ("rgb", punch_hole, "video_damaged"),
        ("rgb", lambda path: write_mp4(path, [CLIP.picture(1, 0)] * 14, fps=30), "length_mismatch"),
        ("pose", lambda path: path.unlink(), "camera_invalid"),
        ("pose", cut, "camera_invalid"),
        ("pose", lambda path: np.savez(path, data=np.zeros((14, 4, 4))), "camera_invalid"),
        ("pose", lambda path: np.savez(path, inds=np.arange(14), data=np.zeros((14, 3, 4))), "camera_invalid"),
        ("pose", lambda path: np.savez(path, inds=np.zeros(14), data=np.zeros((14, 4, 4))), "camera_invalid"),
        ("pose", lambda path: np.savez(path, inds=np.arange(14), data=np.array([{}] * 14)), "camera_invalid"),
        ("pose", lambda path: change_rows(path, lambda rows: rows[3, 3].fill(0)), "camera_invalid"),
        ("intrinsics", lambda path: np.savez(path, inds=np.arange(0, 14, 2), data=np.ones((7, 4))), "length_mismatch"),
        ("intrinsics", lambda path: np.savez(path, inds=np.arange(15), data=np.ones((15, 4))), "length_mismatch"),
        ("depth", cut, "video_unreadable"),
        ("depth", lambda path: replace_member(path, "00014.exr", b""), "frame_count"),
        ("depth", lambda path: replace_member(path, "00003.exr", exr(Z=CLIP.depth(1, 3))[:-20]), "video_damaged"),
        ("flow", lambda path: replace_member(path, "00003.exr", exr(Z=CLIP.depth(1, 3))), "video_damaged"),
        ("mask", lambda path: replace_member(path, "00003.png", b"junk"), "video_damaged"),
        ("mask", lambda path: replace_member(path, "00003.png", png(np.zeros((8, 8), "u1"))), "resolution"),
        (
            "mask",
            lambda path: replace_member(path, "00003.png", png(np.full((96, 144), 256, "u2"))),
            "video_unreadable",
        ),
    ],
)
def test_a_damaged_file_is_named_with_a_reason(root, field, damage, reason, capfd):
    damage(CLIP.path(root, field, 1))
    verdict = judged(root)
    assert verdict.reason == reason
    assert f" views/1/{field}/clip1." in verdict.detail
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(("field", "row"), [("pose", (3, 0)), ("intrinsics", 3)])
def test_a_squashed_pose_or_a_focal_length_of_zero_is_rejected(root, field, row):
    change_rows(CLIP.path(root, field, 1), lambda rows: rows[row].fill(0))
    assert judged(root).reason == "camera_invalid"


def test_rules_set_the_length_and_the_cameras(root):
    assert (judged(root, min_steps=14).reason, judged(root, min_steps=15).reason) == (None, "too_short")
    assert judged(root, cameras={"*": ("2",)}).reason == "camera_missing"
    verdict = judged(root, visibility=(("0", "ball"),))
    assert (verdict.valid, verdict.lacks_image_points) == (True, True)


@pytest.mark.parametrize(("frame", "passing"), [(0, 1), (13, 2), (3, 3)])
def test_the_video_rule_sets_how_many_masks_are_decoded(root, frame, passing):
    replace_member(CLIP.path(root, "mask"), f"{frame:05d}.png", b"junk")
    passed = [judged(root, video=depth).valid for depth in (None, "structure", "sampled", "full")]
    assert passed == [True] * passing + [False] * (4 - passing)
