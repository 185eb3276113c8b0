"""`like` and `map`. That LeRobot really merges such an export is in `make conformance`."""

import json
import re

import av
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import UsageError
from molmo_assets.formats.lerobot.like.format import steps_at_rate
from molmo_assets.formats.registry import load_format
from molmo_assets.recipe.settings import Export
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.lerobot import Reader
from tests.support.templates import FRONT_KEY, JOINTS, WRIST_KEY, franka_map, numbers, write_template
from tests.support.truth import SHOULDER, STORED, WRIST

DEGREES = 180 / np.pi


def like(house, tmp_path, given, status=0):
    (tmp_path / "map.yaml").write_text(given if isinstance(given, str) else yaml.safe_dump(given))
    flags = "--like", tmp_path / "mine", "--map", tmp_path / "map.yaml"
    return convert(house, tmp_path / "out", "lerobot", *flags, status=status)


def timing(folder):
    with av.open(str(folder / f"videos/{WRIST_KEY}/chunk-000/file-000.mp4")) as container:
        stream = container.streams.video[0]
        return stream.codec_context.codec.canonical_name, stream.time_base, next(container.demux(stream)).dts


@pytest.mark.parametrize(
    ("codec", "fps", "steps"),
    [("av1", 30, np.arange(112) // 2), ("h264", 10, np.arange(38) * 3 // 2)],
    ids=["av1, twice as fast", "h264, slower"],
)
def test_it_has_their_features_and_timing_and_each_row_its_own_picture(house, tmp_path, codec, fps, steps):
    mine = write_template(tmp_path / "mine", fps, codec)
    report = like(house, tmp_path, franka_map(DEGREES))
    data, theirs = Reader(tmp_path / "out"), json.loads((mine / "meta/info.json").read_text())
    assert [key for key in ("features", "fps", "robot_type") if data.info[key] != theirs[key]] == []
    assert timing(data.root) == timing(mine)
    assert [truth.read_mark(data.picture(row, WRIST_KEY)) for row in data.rows] == [(5, 4, step) for step in steps]
    assert [truth.read_joint_mark(row["observation.state"][0] / DEGREES)[1] for row in data.rows] == list(steps)
    wanted = STORED[5].actions(house)[steps] * [*[DEGREES] * 7, -100 / 255] + [*[0] * 7, 100]
    np.testing.assert_allclose([row["action"] for row in data.rows], wanted, atol=1e-4)
    (group,) = (document := json.loads((data.root / "export.json").read_text()))["groups"]
    assert (group["action_names"], document["counts"]["frames"]) == (JOINTS, len(steps))
    assert group["fps"] == [fps]
    for stats in (data.stats["action"], group["stats"]["action"]):
        np.testing.assert_allclose(stats["mean"], wanted.mean(axis=0), atol=1e-4)
    assert [f"to make {fps} fps of 15.15" in each for each in report["warnings"][1:]] == [True]


def test_without_a_map_it_proposes_one_that_works_and_doubts_the_units(house, tmp_path):
    write_template(tmp_path / "mine", sizes={WRIST_KEY: (54, 96), FRONT_KEY: (64, 64)})
    error = cli("convert", house, tmp_path / "out", "--format", "lerobot", "--like", tmp_path / "mine", status=2).err
    assert not (tmp_path / "out").exists()
    proposal = error[error.index("map:\n") :]
    proposed = yaml.safe_load(proposal)["map"]
    assert (proposed[WRIST_KEY], proposed[FRONT_KEY]) == (WRIST, {"from": "randomized_zed2_analogue_1", "fit": "crop"})
    assert "gripper.pos: gripper_0  # yours 0 to 100, ours 0 to 255" in proposal
    warnings = like(house, tmp_path, proposal)["warnings"][1:]
    assert [re.findall(r"(\S+) may be in other units: our (\w+)", each) for each in warnings] == [
        [("observation.state", "arm")],
        [("observation.state", "gripper")],
        [("action", "arm")],
    ]


def test_a_crop_keeps_the_middle_and_other_features_their_types(house, tmp_path):
    features = {
        "state": {"dtype": "float64", "shape": [2], "names": {"motors": ["arm_1", "height"]}},
        "actions": {"dtype": "float32", "shape": [1], "names": None},
        "next.done": numbers(["done"], "bool"),
    }
    write_template(tmp_path / "mine", sizes={WRIST_KEY: (106, 106), FRONT_KEY: (106, 106)}, features=features)
    cameras = {WRIST_KEY: {"from": SHOULDER, "fit": "stretch"}, FRONT_KEY: {"from": SHOULDER, "fit": "crop"}}
    rest = {"state": {"height": "end_effector/tcp_z"}, "actions": "arm_2", "next.done": {"value": 0}}
    like(house, tmp_path, cameras | rest)
    data, source = Reader(tmp_path / "out"), truth.decode(STORED[5].video(house, SHOULDER))[9]
    row, height = data.rows[9], STORED[5].array(house, "obs/extra/tcp_pose")[9, 2]
    assert (row["state"], row["next.done"]) == ([STORED[5].rows(house, "obs/agent/qpos")[9]["arm"][1], height], False)
    assert (row["actions"], data.stats["state"]["count"]) == (STORED[5].actions(house)[9, 2], [56])
    assert truth.read_mark(data.picture(row, WRIST_KEY)) == (5, 0, 9)
    assert np.abs(data.picture(row, FRONT_KEY) - source[:, 41:147].astype(int)).mean() < 8


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"observation.images.wirst": WRIST}, f"Did you mean '{WRIST_KEY}'"),
        ({"action": ["arm_0"]}, "gives 1 of 8 numbers"),
        ({"action": {"griper.pos": "gripper_0"}}, "Did you mean 'gripper.pos'"),
        ({"action": {"gripper.pos": {"from": "gripper_0", "scael": 2}}}, "Did you mean 'scale'"),
        ({"action": {"gripper.pos": 0}}, "for a fixed number, `value`"),
        ({"speed": "arm_0"}, "say whose it is"),
        ({"done": "state/arm_0"}, "it is bool"),
        ({"done": {"value": 0.5}}, "0.5 is no bool"),
    ],
)
def test_a_map_that_is_not_clear_is_refused(made_once, given, words):
    features = {"action": numbers(JOINTS), "speed": numbers(["arm_0"]), "done": numbers(["done"], "bool")}
    mine = made_once("template", lambda folder: write_template(folder, features=features))
    with pytest.raises(UsageError, match=words):
        load_format(Export(format="lerobot", like=mine, map=given))


@pytest.mark.parametrize(
    ("edit", "keys", "words"),
    [
        (('"fps": 15, "robot', '"fps": 29.97, "robot'), {}, "has 29.97 fps"),
        (('"dtype": "video"', '"dtype": "image"'), {}, "convert_image_to_video"),
        (('"has_audio": false', '"has_audio": true'), {}, "remove_feature"),
        (("v3.0", "v2.1"), {}, "upgrade it"),
        (("{", "["), {}, "info.json is not as LeRobot"),
        (("", ""), {"frame_stride": 2}, "frame_stride: `like` and `map` decide"),
        (("", ""), {"like": "nowhere"}, "downloaded first"),
        (("", ""), {"like": None, "map": {"a": "b"}}, "Give that key too"),
    ],
)
def test_a_data_set_that_cannot_be_matched_is_refused(tmp_path, edit, keys, words):
    info = write_template(tmp_path) / "meta/info.json"
    info.write_text(info.read_text().replace(*edit))
    with pytest.raises(UsageError, match=words):
        load_format(Export(**{"format": "lerobot", "like": tmp_path} | keys))


def test_velocities_are_not_filled_with_positions_of_the_same_name(house, tmp_path):
    write_template(tmp_path / "mine", features=dict.fromkeys(("action", "observation.speed"), numbers(["arm_0"])))
    error = like(house, tmp_path, {WRIST_KEY: WRIST}, status=2)["error"]
    assert ("what fills observation.speed." in error, "arm_0: CHOOSE" in error) == (True, True)


def test_an_export_follows_their_features_but_not_their_growth(project, house, executor):
    info = write_template(project.folder / "mine") / "meta/info.json"
    export = {"format": "lerobot", "like": "mine", "map": franka_map(DEGREES)}
    keys = {"source": {"folder": str(house)}, "cameras": [WRIST], "exports": [export]}
    project.bare(executor, **keys)
    info.write_text(info.read_text().replace('"total_episodes": 1', '"total_episodes": 2'))
    assert project.bare(executor, **keys) == {}
    write_template(project.folder / "mine", fps=30)
    assert project.bare(executor, **keys) == {"lerobot_shards": 1, "lerobot": 1}
    assert [each["length"] for each in Reader(project.export("lerobot")).episodes] == [2 * 50, 2 * 56]

    keys["exports"] = [export | {"action": "joint_pos_rel"}]
    with pytest.raises(UsageError, match="relative actions cannot be repeated"):
        project.bare(executor, **keys)
    info.unlink()
    assert project.status()["state"] != "up to date"


@given(st.integers(1, 2000), st.integers(10, 200), st.integers(1, 120))
def test_each_row_has_the_latest_step_at_its_time(length, step_ms, wanted):
    steps = steps_at_rate(length, 1000 / step_ms, wanted)
    since_its_start_s = np.arange(len(steps)) / wanted - steps * step_ms / 1000
    drift_s = 0.021 * length * step_ms / 1000  # From a rate that counts as whole.
    assert (steps[0], steps[-1] < length, (np.diff(steps) >= 0).all()) == (0, True, True)
    assert -drift_s <= since_its_start_s.min() <= since_its_start_s.max() <= step_ms / 1000 + drift_s
    assert abs(len(steps) / wanted - length * step_ms / 1000) <= 1 / wanted + drift_s
