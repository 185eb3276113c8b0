import json
import shutil
from contextlib import nullcontext

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from molmo_assets.core.errors import BadEpisode, UsageError
from molmo_assets.formats.registry import load_format
from molmo_assets.io.lerobot_info import Feature
from molmo_assets.pipeline.support import require_support
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.settings import Export, SourceSettings
from molmo_assets.sources.base import load_source
from molmo_assets.sources.folders import list_folder
from molmo_assets.transforms.views import FrameCache
from molmo_assets.validation.checks import Rules
from molmo_assets.video.pyav import decoded_frames
from tests.support import truth
from tests.support.commands import cli, convert
from tests.support.lerobot import Reader
from tests.support.recorded import (
    CAMERAS,
    EPISODES_FILE,
    JOINTS,
    KINDS,
    LENGTHS,
    PUT,
    WIPE,
    edit_info,
    edit_table,
    marks_of,
)

WRIST = "videos/observation.images.wrist"
ROWS = "data/chunk-000/file-000.parquet"
RULES = Rules()


def source_at(folder, **options):
    return load_source(folder, SourceSettings(folder=folder, format="lerobot", options=options))


def verdicts_of(source, rules=RULES):
    packages = [package for own in list_folder(source).packages.values() for package in own]
    files = [file for package in packages for file in source.recordings(package)]
    return [source.judge(file, source.describe(file, rules).episodes[0], rules, measured=True) for file in files]


def rejections_in(folder, rules=RULES):
    return {each.key.traj: (each.reason, each.detail) for each in verdicts_of(source_at(folder), rules) if each.reason}


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_comes_with_its_own_state_and_action(recorded, kind):
    verdicts = verdicts_of(source := source_at(recorded / kind))
    assert [(each.key.traj, each.frames, each.detail) for each in verdicts] == [(n, LENGTHS[n], None) for n in range(6)]
    for serial, verdict in enumerate(verdicts):
        episode, steps = source.episode(verdict.key), range(LENGTHS[serial])
        state, action = episode.states["joints"], episode.actions["joint_pos"]
        assert state.names == action.names == JOINTS
        assert list(map(truth.read_joint_mark, state.values[:, 0])) == [(serial, step) for step in steps]
        assert list(map(truth.read_joint_mark, action.values[:, 0])) == [(serial, step + 1) for step in steps]
        for name, place in CAMERAS.items():
            assert marks_of(decoded_frames(episode.cameras[name].clip())) == [(serial, place, step) for step in steps]
        assert (episode.scene.instruction, episode.scene.fps) == (WIPE if serial % 3 == 2 else PUT, 30)
        assert (episode.robot, episode.success, state.warnings) == ("so101_follower", None, ())
    assert verdicts[0].measures.max_joint_jump == pytest.approx(np.sin(1 / 3))


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("3.0-av1", []), ("3.0-h264", ["--video", "copy"]), ("2.1-av1", ["--video", "copy", "--version", "2.1"])],
)
def test_convert_gives_the_same_rows_in_the_same_order(recorded, tmp_path, kind, flags):
    convert(recorded / kind, tmp_path / "out", "lerobot", "--source-format", "lerobot", *flags)
    ours, theirs = Reader(tmp_path / "out"), sorted((recorded / kind).glob("data/*/*.parquet"))
    assert ours.trace(CAMERAS) == list(range(6))
    assert ours.rows == [row for path in theirs for row in pq.read_table(path).to_pylist()]
    assert (ours.tasks, ours.info["robot_type"], ours.info["fps"]) == ([PUT, WIPE], "so101_follower", 30)
    assert ours.info["features"]["action"]["names"] == list(JOINTS)
    assert [each.frames for each in verdicts_of(source_at(tmp_path / "out")) if each.valid] == list(LENGTHS)


def in_row(number, **values):
    return lambda rows: rows[number].update(values)


def wrist_at(episode, start, end):
    return in_row(episode, **{f"{WRIST}/from_timestamp": start / 30, f"{WRIST}/to_timestamp": end / 30})


def swapped(rows):
    rows[9], rows[10] = rows[10], rows[9]


@pytest.mark.parametrize(
    ("file", "change", "reason", "words"),
    [
        (ROWS, in_row(9, action=[0, np.nan, 0, 0]), "not_finite", "its action holds"),
        (ROWS, in_row(9, action=[0, None, 0, 0]), "not_finite", "its action holds"),
        (ROWS, in_row(9, **{"observation.state": [0.0] * 3}), "length_mismatch", "does not have 4 numbers"),
        (ROWS, in_row(9, action=None), "length_mismatch", "does not have 4 numbers"),
        (ROWS, in_row(10, timestamp=0.1), "timestamps", "row 2 has the timestamp 0.1000, where 30 fps call for 0.0667"),
        (ROWS, in_row(10, timestamp=None), "timestamps", "row 2"),
        (ROWS, in_row(10, task_index=7), "row_unreadable", "task_index 7"),
        (ROWS, swapped, "offsets", "frame_index does not count from 0 in steps of 1, at row 1"),
        (ROWS, lambda rows: rows.pop(16), "length_mismatch", "holds 8 rows of it, but its metadata gives 9"),
        (EPISODES_FILE, in_row(1, length=None), "length_mismatch", "holds 9 rows"),
        (EPISODES_FILE, in_row(1, dataset_from_index=7, dataset_to_index=16), "offsets", "gives the rows 7 to 15"),
        (EPISODES_FILE, in_row(1, **{"data/file_index": 1}), "length_mismatch", "file-001.parquet holds 0 rows"),
        (EPISODES_FILE, in_row(1, **{"data/file_index": 5}), "source_unreadable", "file-005.parquet does not exist"),
        (EPISODES_FILE, in_row(1, **{f"{WRIST}/file_index": 5}), "video_missing", "wrist/chunk-000/file-005.mp4"),
        (EPISODES_FILE, wrist_at(1, 8, 40), "offsets", "32 frames for 9 rows"),
        (EPISODES_FILE, wrist_at(1, np.nan, 17), "offsets", "for 9 rows"),
        (EPISODES_FILE, wrist_at(1, 8.4, 17.4), "timestamps", "shows frame 0 at -0.0133 s"),
        (EPISODES_FILE, wrist_at(1, 38, 47), "frame_count", "has 0 frames"),
    ],
)
def test_a_fault_costs_only_its_own_episode(copy_of, file, change, reason, words):
    edit_table((root := copy_of()) / file, change)
    ((episode, (found, detail)),) = rejections_in(root, Rules(video="structure")).items()
    assert (episode, found) == (1, reason)
    assert detail.startswith("episode_000001: ")
    assert words in detail


def test_episodes_that_claim_the_same_frames_are_both_rejected_unless_that_camera_is_left_out(copy_of):
    edit_table((root := copy_of()) / EPISODES_FILE, wrist_at(1, 7, 16))
    found = rejections_in(root)
    assert {episode: reason for episode, (reason, _) in found.items()} == {0: "offsets", 1: "offsets"}
    assert "also gives to episode 1" in found[0][1]
    assert rejections_in(root, Rules(cameras={"so101_follower": ("front",)})) == {}


@pytest.mark.parametrize("kind", ["3.0-av1", "3.0-h264"])
def test_damage_to_a_shared_video_costs_only_the_episodes_that_it_touches(copy_of, kind):
    video = (root := copy_of(kind)) / WRIST / "chunk-000/file-000.mp4"
    with av.open(str(video)) as container:
        hole, cut = (
            (each.pos, each.size) for each in map(container.streams.video[0].index_entries.__getitem__, (10, 30))
        )
    content = bytearray(video.read_bytes())
    content[hole[0] + 8 : sum(hole)] = bytes(hole[1] - 8)
    video.write_bytes(content[: cut[0] + 5])
    assert {n: reason for n, (reason, _) in rejections_in(root).items()} == {1: "video_damaged", 3: "video_unreadable"}


def test_a_video_of_another_episode_or_rate_is_rejected(copy_of):
    videos = (root := copy_of("2.1-av1")) / "videos/chunk-000/observation.images.front"
    shutil.copy(videos / "episode_000002.mp4", videos / "episode_000001.mp4")
    assert {n: reason for n, (reason, _) in rejections_in(root).items()} == {1: "frame_count"}
    edit_info(root, lambda info: info.update(fps=15))
    edit_table(
        root / "data/chunk-000/episode_000000.parquet",
        lambda rows: [r.update(timestamp=2 * r["timestamp"]) for r in rows],
    )
    assert "shows frame 1 at 0.0333 s, where 15 fps call for 0.0667" in rejections_in(root)[0][1]


def as_images(info):
    for name in CAMERAS:
        info["features"][f"observation.images.{name}"]["dtype"] = "image"


def with_info(change):
    return lambda root: edit_info(root, change)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: (root / "meta/info.json").write_text("{"), r"info\.json is not as LeRobot.*Invalid JSON"),
        (with_info(lambda info: info.update(fps=0)), "fps: Input should be greater than 0"),
        (with_info(lambda info: info.update(codebase_version="v4.0")), "version v4.0, but 2.1 and 3.0"),
        (with_info(lambda info: info.update(data_path="../{file_index}.parquet")), "inside the data set"),
        (with_info(lambda info: info.update(video_path="{camera}.mp4")), "video_path: .*LeRobot's patterns"),
        (with_info(as_images), "convert_image_to_video"),
        (with_info(lambda info: info["features"].pop("action")), r"no feature 'action'.*source\.options\.action"),
        (lambda root: (root / EPISODES_FILE).write_bytes(b"PAR1"), r"file-000\.parquet cannot be read.*not finalized"),
        (lambda root: shutil.rmtree(root / "meta/episodes"), "lists no episodes"),
        (lambda root: edit_table(root / EPISODES_FILE, in_row(1, episode_index=0)), "a number of its own"),
        (lambda root: edit_table(root / EPISODES_FILE, lambda rows: rows[0].pop("length")), "length"),
        (lambda root: (root / "meta/tasks.parquet").unlink(), r"tasks\.parquet does not exist"),
        (lambda root: shutil.rmtree(root / "meta"), r"holds no LeRobot data sets, each with its meta/info\.json"),
    ],
)
def test_a_data_set_that_cannot_be_listed_is_refused_with_the_cause(copy_of, spoil, words):
    spoil(root := copy_of())
    with pytest.raises(UsageError, match=words):
        list_folder(source_at(root))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "b"], ("a", "b")),
        ({"motors": ["a", "b"]}, ("a", "b")),
        ({"b": 1, "a": 0}, ("a", "b")),
        ([["a", "b"]], ("a", "b")),
        (["state"], ("state_0", "state_1")),
        (["a", "a"], ("state_0", "state_1")),
        (None, ("state_0", "state_1")),
    ],
)
def test_dimensions_keep_their_names_in_each_form_that_data_sets_give_them(names, expected):
    assert Feature(dtype="float32", shape=(2,), names=names).dimension_names("observation.state") == expected


def test_other_features_are_offered_to_code_and_named_as_not_exported(copy_of):
    more = {"observation.effort": {"dtype": "int64", "shape": [1]}, "next.success": {"dtype": "bool", "shape": [1]}}
    edit_info(root := copy_of(), lambda info: info["features"].update(more))

    def extend(rows):
        for row in rows:
            row.update({"observation.effort": row["index"], "next.success": row["index"] == 16})
        rows[12]["task_index"] = 1

    edit_table(root / ROWS, extend)
    source = source_at(root)
    first, second = (source.episode(each.key) for each in verdicts_of(source)[:2])
    assert (first.success, second.success, second.scene.instruction) == (False, True, PUT)
    assert second.states["observation.effort"].values[:, 0].tolist() == list(range(8, 17))
    assert [("observation.effort" in each, "first task" in each) for each in second.states["joints"].warnings] == [
        (True, False),
        (False, True),
    ]
    assert source_at(root, state="observation.effort").episode(first.ref).states["joints"].names == ("effort_0",)


def test_data_sets_below_a_folder_are_configs_and_keep_their_splits(copy_of, tmp_path):
    edit_info(copy_of(name="me/cubes"), lambda info: info.update(splits={"train": "0:2", "val": "4:6"}))
    copy_of("2.1-av1", "me/plates/test")
    found = list_folder(source_at(tmp_path / "me")).packages
    assert {place: len(own) for place, own in found.items()} == {
        ("cubes", "train"): 4,
        ("cubes", "val"): 2,
        ("plates", "test"): 6,
    }
    assert len({each.key.id for each in verdicts_of(source_at(tmp_path / "me"), Rules(video=None))}) == 12


def test_an_edit_of_the_metadata_is_seen_by_the_same_process(copy_of):
    source = source_at(root := copy_of("2.1-av1"))
    before, ref = list_folder(source).stamps, verdicts_of(source)[0].key
    (root / "meta/tasks.jsonl").write_text("\ufeff" + json.dumps({"task_index": 0, "task": "2024-01-01"}) + "\r\n\r\n")
    assert source.episode(ref).scene.instruction == "2024-01-01"
    edited = list_folder(source).stamps
    assert not set(before.values()) & set(edited.values())
    (root / "meta/episodes.jsonl").write_text((root / "meta/episodes.jsonl").read_text().replace(": 9}", ": 7}"))
    assert [name for name, stamp in list_folder(source).stamps.items() if stamp != edited[name]] == ["episode_000001"]


def test_a_recipe_catalogues_selects_transforms_and_shows_it(copy_of, project, executor):
    (root := copy_of()).joinpath("README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (project.folder / "cuts.py").write_text(
        "def halve(episode):\n    return episode.select(range(0, len(episode), 2))\n"
    )
    keys = {"select": {"where": "instruction LIKE 'Wipe%' AND fps = 30"}, "transforms": ["cuts:halve"]}
    project.bare(
        executor, source={"folder": str(root), "format": "lerobot", "configs": None}, exports=["lerobot"], **keys
    )
    assert Reader(project.export("lerobot")).info["total_frames"] == 5 + 7
    reader = Reader(project.export("lerobot"))
    marks = [
        (truth.read_joint_mark(row["observation.state"][0]), truth.read_mark(reader.picture(row, "wrist")))
        for row in reader.rows
    ]
    assert marks == [((n, step), (n, 1, step)) for n in (2, 5) for step in range(0, LENGTHS[n], 2)]
    assert project.document("lerobot")["licence"] == "apache-2.0"
    rows = sorted(project.catalog(), key=lambda row: row["traj"])
    assert [(row["config"], row["traj"], row["frames"], row["valid"]) for row in rows] == [
        ("cubes", n, LENGTHS[n], n in (2, 5) or None) for n in range(6)
    ]
    cli("show", rows[2]["episode_id"], "--home", project.home, "--out", project.folder / "page.html")
    page = (project.folder / "page.html").read_text()
    assert "naïvely" in page
    assert "out of step" not in page


def test_another_choice_of_features_redoes_the_export(recorded, project, executor):
    source = {"folder": str(recorded / "2.1-h264"), "format": "lerobot", "configs": None}
    for options, first_step in (({}, 0), ({"state": "action"}, 1)):
        project.bare(executor, source=source | {"options": options}, exports=["lerobot"])
        assert truth.read_joint_mark(Reader(project.export("lerobot")).rows[0]["observation.state"][0]) == (
            0,
            first_step,
        )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["radym"], "radym needs poses, and a lerobot source has none. Use lerobot."),
        (["lerobot", "--features", "poses"], "a lerobot source gives no poses"),
        (["lerobot", "--depth"], "a lerobot source gives no depth"),
        (["lerobot", "--action", "ee_pose"], "action: a lerobot source gives no ee_pose"),
        (["lerobot", "--state", "end_effector"], "state: a lerobot source gives no end_effector"),
        (["lerobot", "--cameras", "frnt"], "Did you mean 'front'?"),
    ],
)
def test_an_export_that_needs_what_it_lacks_is_refused_before_any_work(recorded, tmp_path, flags, words):
    refusal = cli(
        "convert", recorded / "3.0-av1", tmp_path / "out", "--source-format", "lerobot", "--format", *flags, status=2
    )
    assert words in " ".join(refusal.err.split())
    assert not (tmp_path / "out").exists()


def test_groots_modalities_cover_each_dimension_whatever_its_name(copy_of, tmp_path):
    edit_info(root := copy_of(), lambda info: info["features"]["action"].update(names=["a_x", "b_x", "a_y", "b_y"]))
    cli("convert", root, tmp_path / "out", "--source-format", "lerobot", "--format", "lerobot", "--preset", "groot")
    modality = json.loads((tmp_path / "out/meta/modality.json").read_text())
    assert list(modality["state"]) == ["shoulder_pan_pos", "shoulder_lift_pos", "elbow_flex_pos", "gripper_pos"]
    assert list(modality["action"].values()) == [{"start": n, "end": n + 1} for n in range(4)]


def test_a_transform_of_the_users_may_add_the_action_that_it_lacks(recorded, project, executor):
    (project.folder / "hands.py").write_text(
        "from dataclasses import replace\n"
        "def add(episode):\n    return replace(episode, actions={'ee_pose': episode.actions['joint_pos']})\n"
    )
    source = {"folder": str(recorded / "2.1-h264"), "format": "lerobot", "configs": None}
    keys = {"exports": [{"format": "lerobot", "action": "ee_pose"}]}
    with pytest.raises(UsageError, match="gives no ee_pose"):
        require_support(read_recipe(project.recipe(source=source, transforms=["trim_idle"], **keys)))
    require_support(read_recipe(project.recipe(source=source, transforms=["hands:add"], **keys)))
    project.bare(executor, source=source, transforms=["hands:add"], **keys)
    assert Reader(project.export("lerobot")).trace(CAMERAS) == list(range(6))


@pytest.mark.parametrize(("name", "is_relative"), [("arm_delta_0", True), ("Delta_x", True), ("deltoid.pos", False)])
def test_steps_of_an_action_that_is_named_as_deltas_are_not_dropped(copy_of, name, is_relative):
    edit_info(root := copy_of(), lambda info: info["features"]["action"].update(names=[name, *JOINTS[1:]]))
    source = source_at(root)
    episode = source.episode(verdicts_of(source, Rules(video=None))[0].key)
    with pytest.raises(BadEpisode, match="its relative action") if is_relative else nullcontext():
        load_format(Export(format="lerobot", frame_stride=2)).prepare(episode, None, FrameCache())


def test_data_sets_whose_dimensions_are_in_other_orders_are_told_apart_by_name(copy_of, tmp_path):
    copy_of(name="me/cubes")
    edit_info(copy_of(name="me/plates"), lambda info: info["features"]["action"]["names"].reverse())
    flags = "--source-format", "lerobot", "--format", "lerobot"
    refusal = " ".join(cli("convert", tmp_path / "me", tmp_path / "out", *flags, status=2).err.split())
    assert all(f"the action [{', '.join(names)}]" in refusal for names in (JOINTS, JOINTS[::-1]))
