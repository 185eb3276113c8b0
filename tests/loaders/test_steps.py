import tempfile
from itertools import groupby, islice

import numpy as np
import pytest
import zstandard

from molmo_assets import MolmoAssetsError, stream_steps
from molmo_assets.demo.packing import house_package, tar_bytes, write_split
from molmo_assets.demo.sample import FRANKA, RBY1
from molmo_assets.sources.molmobot import houses as holding
from tests.support import truth
from tests.support.truth import SHOULDER, STORED, WRIST


def serial_of(step):
    return truth.read_joint_mark(step["state"].get("arm", step["state"].get("left_arm"))[0])[0]


def serials(steps):
    return [serial for serial, _ in groupby(map(serial_of, steps))]


def assert_traced(steps, cameras):
    count = 0
    for count, step in enumerate(steps, 1):  # noqa: B007
        serial, t = serial_of(step), step["step"]
        assert truth.read_joint_mark(step["state"]["arm"][0]) == (serial, t)
        assert truth.read_joint_mark(step["action"]["arm"][0]) == (serial, t + 1)
        for camera in cameras:
            assert truth.read_mark(step[camera]) == (serial, STORED[serial].motion.rig.cameras.index(camera), t)
    return count


@pytest.mark.parametrize("origin", ["hub", "folder"])
def test_each_state_and_frame_comes_with_the_action_taken_from_it(hub, sample_houses, origin, caplog):
    source = {"hub": hub.repo, "folder": sample_houses}[origin]
    count = assert_traced(stream_steps(source, config=FRANKA, cameras=[WRIST, SHOULDER]), [WRIST, SHOULDER])
    assert count == sum(STORED[serial].motion.steps - 2 for serial in truth.FRANKA_TRAIN)
    assert [record.args[0] for record in caplog.records] == ["frame_count", "row_unreadable"]


def test_raw_alignment_has_the_reference_scripts_keys_and_rows(hub, sample_houses):
    steps = list(stream_steps(config=RBY1, parts=0, alignment="raw"))
    assert [step["action"] for step in steps] == STORED[10].rows(sample_houses, "actions/commanded_action")
    videos = ["head_camera", "wrist_camera_l", "wrist_camera_l_depth", "wrist_camera_r", "wrist_camera_r_depth"]
    assert list(steps[0]) == ["traj_info", "step", "action", "state", *videos]
    for video in videos:
        np.testing.assert_array_equal(
            [step[video] for step in steps], truth.decode(STORED[10].video(sample_houses, video))
        )
    info = steps[0]["traj_info"]
    assert (info["scene_id"], info["traj_id"], info["task_type"]) == ("part0_house_2", "1_of_1_ep1", "pick_and_place")
    assert (info["config"].robot_config.name, "frozen_config" in info) == ("rby1m", False)


def test_it_is_lazy_and_writes_nothing(hub, sample_houses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    steps = stream_steps()
    assert hub.requests == []
    assert len(list(islice(steps, 5))) == 5
    assert hub.traffic["shard_bytes"] == len(house_package(STORED[14].h5(sample_houses).parent))
    assert list(tmp_path.iterdir()) == []


def test_a_seed_fixes_the_order_of_packages_and_each_shard_is_resolved_once(hub):
    in_order = serials(stream_steps(cameras=[]))
    assert in_order == [14, 1, 2, 3, 4, 5, 6, 13, 10, 11, 12]  # Without cameras, a broken video does not matter.
    assert hub.traffic["shard_resolves"] == 5
    first, again, other = (serials(stream_steps(cameras=[], shuffle=True, seed=seed)) for seed in (0, 0, 1))
    assert in_order != first == again != other
    assert sorted(first) == sorted(other) == sorted(in_order)


def test_a_large_package_in_another_member_order_gives_the_same_steps(hub, sample_houses, tmp_path, monkeypatch):
    paths = sorted(
        STORED[1].h5(sample_houses).parent.iterdir(), key=lambda path: (path.suffix == ".h5", path.name[::-1])
    )
    content = zstandard.compress(tar_bytes((f"house_1/{path.name}", path.read_bytes()) for path in paths))
    write_split(tmp_path / "repo", FRANKA, "train", [[(0, "house_1.tar.zst", content)]])
    hub.publish(tmp_path / "repo")
    monkeypatch.setattr(holding, "HELD_BYTES", 300_000)
    assert assert_traced(stream_steps(cameras=WRIST, action="joint_pos"), [WRIST]) == 122 + 50 + 53
    assert hub.traffic["shard_bytes"] > len(content)


def test_faults_of_the_hub_do_not_show_in_the_steps(hub):
    for fault in ("garble", "drop", "expire", (503, {})):
        hub.fail(fault)
    assert assert_traced(stream_steps(config=FRANKA, split="val", cameras=WRIST), [WRIST]) == 50


def test_a_cut_package_is_an_error_and_gives_no_steps(hub, sample_houses, tmp_path):
    write_split(
        tmp_path / "repo", FRANKA, "train", [[(0, "a", house_package(STORED[1].h5(sample_houses).parent)[:-1])]]
    )
    hub.publish(tmp_path / "repo")
    with pytest.raises(MolmoAssetsError, match="cut off"):
        next(stream_steps())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cameras": ["wrist_camera_zed"]}, f"Did you mean '{WRIST}'?"),
        ({"config": "RBY1PickAndPlace"}, f"Did you mean '{RBY1}'?"),
        ({"alignment": "nxt"}, "Did you mean 'next'?"),
        ({"parts": [5]}, "no part 5"),
        ({"source": "/no/such/folder"}, "neither a folder nor a repo id"),
    ],
)
def test_a_wrong_argument_is_explained(hub, arguments, message):
    with pytest.raises(MolmoAssetsError) as raised:
        next(stream_steps(**arguments))
    assert message in str(raised.value)


def test_a_folder_that_lacks_the_videos_is_an_error_not_an_empty_stream(houses):
    for video in houses.rglob(f"*{SHOULDER}*"):
        video.unlink()
    with pytest.raises(MolmoAssetsError, match=r"does not exist\. Check `cameras`"):
        next(stream_steps(houses, config=FRANKA))
