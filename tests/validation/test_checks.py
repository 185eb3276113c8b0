import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from benchmarks.baselines import official_verdicts
from molmo_assets.core.progress import Progress
from molmo_assets.demo.recording import json_rows
from molmo_assets.sources import verdicts as judging
from molmo_assets.sources.molmobot.checks import describe_file, judge_episode
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.sources.molmobot.trainer import file_tasks
from molmo_assets.validation.checks import Rules
from tests.support import tasks
from tests.support.editing import edit, get_row, replace, set_row
from tests.support.truth import SHOULDER, STORED, WRIST

POINTS = "obs/extra/object_image_points"
SEES = ((SHOULDER, "pickup_obj"),)


@pytest.fixture
def root(sample_houses, tmp_path):
    """House 1 alone. Serial 2 stores image points as groups, and serial 3 as JSON rows."""
    shutil.copytree(STORED[1].h5(sample_houses).parent, STORED[1].h5(tmp_path).parent)
    return tmp_path


def verdict_on(serial, root, **rules):
    file, rules = STORED[serial].batch.file(root), Rules(**{"video": "structure"} | rules)
    verdict = describe_file(file, rules).episodes[STORED[serial].traj]
    return judge_episode(file, verdict, rules) if verdict.valid else verdict


def shorten(path):
    return lambda group: replace(group, path, group[path][:-1])


def with_value(path, group_name, value):
    return lambda group: set_row(group, path, 9, get_row(group, path, 9) | {group_name: value})


def hide(group):
    if isinstance(group[POINTS], h5py.Group):
        group[f"{POINTS}/pickup_obj/{SHOULDER}/num_points"][0] = 0
    else:
        set_row(group, POINTS, 0, {"pickup_obj": {SHOULDER: []}})


def nan_among_points(group):
    replace(
        group, POINTS, json_rows([{"pickup_obj": {SHOULDER: [[0.5, 0.5]]}, "other": {SHOULDER: [[np.nan, 0]]}}] * 52)
    )


def video_of(group, stream):
    return Path(group.file.filename).with_name(f"episode_00000001_{stream}_batch_1_of_2.mp4")


ALSO_OFFICIAL = {
    "no actions": (lambda group: group.pop("actions"), "actions_missing"),
    "an empty actions group": (lambda group: group["actions"].clear(), "actions_missing"),
    "a short action column": (shorten("actions/joint_pos"), "length_mismatch"),
    "a cut action row": (lambda group: set_row(group, "actions/ee_pose", 0, b'{"arm": [1'), "row_unreadable"),
    "a blank row": (lambda group: set_row(group, "actions/joint_pos", 5, b""), "row_unreadable"),
    "two values in a row": (lambda group: set_row(group, "obs/agent/qvel", 5, b"{},{}"), "row_unreadable"),
    "a NUL inside a row": (lambda group: set_row(group, "obs/agent/qvel", 5, b"{}\0{}"), "row_unreadable"),
    "no agent": (lambda group: group.pop("obs/agent"), "state_missing"),
    "no qvel": (lambda group: group.pop("obs/agent/qvel"), "state_missing"),
    "short qpos": (shorten("obs/agent/qpos"), "length_mismatch"),
    "a hidden object": (hide, "not_visible"),
    "an unrecorded object": (lambda group: group.pop(f"{POINTS}/pickup_obj"), "visibility_unrecorded"),
    "an unrecorded camera": (lambda group: group.pop(f"{POINTS}/pickup_obj/{SHOULDER}"), "visibility_unrecorded"),
    "no image points at all": (lambda group: group.pop(POINTS), None),
    "no cameras": (lambda group: group["obs/sensor_param"].clear(), "camera_missing"),
    "a missing video": (lambda group: video_of(group, SHOULDER).unlink(), "video_missing"),
    "no depth video": (lambda group: video_of(group, f"{WRIST}_depth").unlink(), None),
    "a cut depth video": (lambda group: video_of(group, f"{WRIST}_depth").write_bytes(b"cut"), "video_unreadable"),
    "another episode's video": (
        lambda group: shutil.copy(str(video_of(group, WRIST)).replace("01_wrist", "00_wrist"), video_of(group, WRIST)),
        "frame_count",
    ),
    "a gap in the numbers": (lambda group: group.file.copy("traj_0", "traj_7"), "trajectory_numbering"),
    "counts without points": (lambda group: group.pop(f"{POINTS}/pickup_obj/{SHOULDER}/points"), None),
    "NaN among the points": (nan_among_points, None),
    "null for the dummy action": (lambda group: set_row(group, "actions/joint_pos", 0, None), None),
    "a note beside an action": (with_value("actions/commanded_action", "phase", "grasp"), None),
    "no scene": (lambda group: group.pop("obs_scene"), None),
    "nothing": (lambda group: None, None),
}
OURS_ALONE = {
    "NaN in a joint": (with_value("obs/agent/qpos", "arm", [np.nan] * 7), "not_finite"),
    "infinity in an action": (with_value("actions/joint_pos", "gripper", [np.inf]), "not_finite"),
    "null in an action": (with_value("actions/joint_pos", "gripper", [None]), "not_finite"),
    "a joint too few": (with_value("actions/joint_pos", "arm", [0.0] * 6), "row_unreadable"),
    "NaN in a camera": (
        lambda group: group[f"obs/sensor_param/{WRIST}/cam2world_gl"].__setitem__(3, np.nan),
        "not_finite",
    ),
    "a pose of zeros": (
        lambda group: group[f"obs/sensor_param/{WRIST}/cam2world_gl"].__setitem__(3, 0),
        "camera_invalid",
    ),
    "a short camera column": (shorten(f"obs/sensor_param/{WRIST}/intrinsic_cv"), "length_mismatch"),
    "an empty state": (lambda group: set_row(group, "obs/agent/qpos", 20, {}), "state_missing"),
    "a state without its gripper": (
        lambda group: set_row(group, "obs/agent/qpos", 0, {"arm": [0] * 7}),
        "state_missing",
    ),
    "a camera beyond float32": (
        lambda group: replace(group, f"obs/sensor_param/{WRIST}/intrinsic_cv", np.full((52, 3, 3), 1e300)),
        "not_finite",
    ),
    "an empty action": (lambda group: set_row(group, "actions/joint_pos", 20, {}), "empty_action"),
    "an empty command": (lambda group: set_row(group, "actions/commanded_action", 50, {}), "empty_action"),
    "a shipped rejection": (
        lambda group: group.file.create_dataset("valid_traj_mask", data=[True, False]),
        "shipped_mask",
    ),
}


@pytest.mark.parametrize("fault", ALSO_OFFICIAL | OURS_ALONE)
def test_each_fault_gets_its_reason_and_the_official_verdict_where_that_looks(root, fault):
    change, reason = (ALSO_OFFICIAL | OURS_ALONE)[fault]
    edit(STORED[2], root, change)
    verdict = verdict_on(2, root, visibility=SEES)
    assert verdict.reason == reason
    assert reason is None or verdict.detail.startswith("house_1/trajectories_batch_1_of_2.h5 traj_1: ")
    assert verdict_on(1, root).valid == (reason != "trajectory_numbering")

    file = STORED[2].batch.file(root)
    file_tasks.repair((file, None), overwrite=True, dry_run=False)
    assert verdict_on(2, root, visibility=SEES).reason == reason
    pytest.importorskip("decord", reason="the official method needs decord")
    assert official_verdicts(file.path, SEES)[1] == (reason is None or fault in OURS_ALONE)


def test_visibility_is_read_from_json_rows_too(root):
    assert verdict_on(3, root, visibility=SEES).valid
    assert verdict_on(3, root, visibility=((SHOULDER, "door_handle"),)).reason == "visibility_unrecorded"
    edit(STORED[3], root, hide)
    assert verdict_on(3, root, visibility=SEES).detail.endswith(
        f"{SHOULDER} does not see pickup_obj in the first frame."
    )


def test_min_steps_counts_the_dummy_and_the_end(root):
    assert [verdict_on(2, root, min_steps=steps).reason for steps in (52, 53)] == [None, "too_short"]


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({"video": None}, None),
        ({"video": "structure"}, None),
        ({"video": "structure", "frames_to_check": 1}, "video_damaged"),
        ({"video": "sampled"}, "video_damaged"),
        ({"video": "full"}, "video_damaged"),
        ({"video": "full", "cameras": {"*": ("wrist_camera_l",)}}, None),
    ],
)
def test_a_damaged_picture_is_found_by_the_checks_that_decode(sample_houses, rules, reason):
    assert verdict_on(12, sample_houses, **rules).reason == reason


def test_a_stored_name_wins_over_a_derived_one_but_cannot_leave_the_house(root):
    def name(text):
        return lambda group: group["obs/sensor_data"].update({WRIST: np.frombuffer(text.ljust(100, b"\0"), np.uint8)})

    STORED[2].video(root, WRIST).rename(STORED[2].h5(root).with_name("renamed.mp4"))
    edit(STORED[2], root, name(b"renamed.mp4"))
    edit(STORED[3], root, name(b"../house_1/renamed.mp4"))
    assert [verdict_on(serial, root).reason for serial in (2, 3)] == [None, "video_missing"]


def test_a_decoder_that_crashes_or_hangs_costs_one_episode(root, executor, monkeypatch):
    edit(STORED[1], root, lambda group: group.file.copy("traj_0", "traj_2"))
    described = judging.describe_files(MolmoBot.at(root), [STORED[1].batch.file(root)], Rules(), executor)
    monkeypatch.setattr(judging, "judge_one", tasks.judge_but_crash_or_hang)
    monkeypatch.setattr(judging, "EPISODE_TIMEOUT_S", 10)  # It includes the start of a worker.
    (judged,) = judging.judge_described(MolmoBot.at(root), described, Rules(), executor, Progress())
    assert [verdict.reason for verdict in judged.episodes] == ["decoder_crashed", "decoder_hung", None]


@pytest.mark.parametrize("path", ["actions/joint_pos", "obs/agent/qpos", "success", "obs_scene", POINTS])
def test_a_data_set_that_declares_terabytes_costs_one_episode(root, path):
    def enlarge(group):
        del group[path]
        group.create_dataset(path, (52, 1 << 37), np.uint8, chunks=(1, 1 << 20))

    edit(STORED[2], root, enlarge)
    verdict = verdict_on(2, root, visibility=SEES)
    assert (verdict.reason, f"{path} declares 7,146,825,580,544 bytes" in verdict.detail) == ("h5_unreadable", True)
    assert verdict_on(1, root).valid
