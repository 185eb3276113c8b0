import json
import sys
import time

import pytest

from molmo_assets.demo.sample import FRANKA, RBY1
from molmo_assets.pipeline.exporting.tasks import Conversion, convert_episode
from molmo_assets.recipe.settings import Export
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.video.pyav import PyAVDecoder
from tests.support import truth
from tests.support.commands import FLAGS, cli, convert, start_cli
from tests.support.truth import SHOULDER, STORED, WRIST


@pytest.mark.parametrize("format", FLAGS)
def test_the_same_input_gives_the_same_bytes_and_is_not_changed(exports, house, tmp_path, format):
    before = truth.checksums(house)
    convert(house, tmp_path, format, "--cameras", WRIST, *FLAGS[format], "--num-workers", 1)
    assert truth.checksums(tmp_path) == truth.checksums(exports / format)
    assert truth.checksums(house) == before
    document = json.loads((tmp_path / "export.json").read_text())
    assert {name: file["sha256"] for name, file in document["files"].items()} == truth.checksums(
        tmp_path, ["export.json"]
    )
    assert (document["format"], document["settings"]["cameras"], "ODC" in document["credit"]) == (
        format,
        {"*": [WRIST]},
        True,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["cosmos", "--cameras", "wrist_camera_zed"], f"Did you mean '{WRIST}'?"),
        (["webdataset", "--buffer", "40x"], "buffer: '40x' cannot be read from 'x' on"),
        (["webdataset", "--depth"], f"{SHOULDER} has no depth"),
        (["radym", "--depth", "--cameras", SHOULDER], f"{SHOULDER} has no depth"),
        (["webdataset", "--check-resolution", "352x624"], "gives 106x188, not 352x624"),
        (["cosmos", "--resize", "101x100"], "--resize: '101x100' is not a size"),
        (["cosmos", "--crop", "60,60,0,0"], "the crop leaves nothing"),
        (["cosmos", "--action", "joint_pos_rel", "--frame-stride", 2], "would drop steps of a relative action"),
        (["lerobot", "--preset", "groot", "--version", "3.0"], "GR00T reads version 2.1"),
        (["lerobo"], "--format: 'lerobo' is not a choice. Did you mean 'lerobot'?"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_work(house, tmp_path, flags, message):
    assert message in convert(house, tmp_path / "out", *flags, status=2)["error"]
    assert not (tmp_path / "out").exists()


def test_a_foreign_folder_is_refused_and_our_own_is_replaced(house, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "it holds thesis.tex" in convert(house, tmp_path, "cosmos", status=2)["error"]
    assert "which convert never changes" in convert(house, house / "out", "cosmos", status=2)["error"]
    convert(house, tmp_path / "out", "radym")
    convert(house, tmp_path / "out", "cosmos")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "README.md",
        "aspect_ratio_16_9",
        "episodes.parquet",
        "export.json",
    ]


def test_what_validate_rejected_is_left_out(houses, tmp_path):
    folder = houses / FRANKA / "part0/train"
    cli("validate", folder, "--min-steps", 56)
    assert convert(folder, tmp_path / "out", "cosmos")["invalid"] == 3
    assert truth.serials_in_cosmos(tmp_path / "out") == {1, 5}


def test_a_killed_conversion_resumes(exports, house, tmp_path):
    arguments = [house, tmp_path, "--format", "radym", "--cameras", WRIST, "--depth"]
    with start_cli("convert", *arguments) as run:
        while run.poll() is None and not any(tmp_path.glob(".converting*/*")):
            time.sleep(0.001)
        run.kill()
    assert not (tmp_path / "export.json").exists()
    cli("convert", *arguments)
    assert truth.checksums(tmp_path) == truth.checksums(exports / "radym")


def test_exports_of_one_episode_share_a_decode(house, tmp_path, monkeypatch):
    decoded, decode = [], PyAVDecoder.stored_frames
    monkeypatch.setattr(
        PyAVDecoder, "stored_frames", lambda self, clip: decoded.append(clip.path) or decode(self, clip)
    )
    targets = [(Export.model_validate({"format": name, "resize": "64x96"}), tmp_path / name) for name in FLAGS]
    for _, folder in targets:
        folder.mkdir()
    results = convert_episode(
        Conversion(MolmoBot.at(house), STORED[5].batch.file(house).key(1), targets, {"*": (WRIST,)}, tmp_path)
    )
    assert [len(result.samples) for result in results] == [1, 1, 1, 1]
    assert decoded == [STORED[5].video(house, WRIST)]


def test_a_recipes_exports_convert_in_one_pass_and_equal_those_made_alone(hub, project, monkeypatch):
    passes = []
    monkeypatch.setattr("molmo_assets.cli.bars.Bars.begin", lambda _, activity, *__: passes.append(activity))
    exports = [{"format": name, "resize": "64x96"} for name in FLAGS]
    unfit = {"name": "unfit", "format": "webdataset", "depth": True}
    keys = {"source": {"parts": [1]}, "cameras": [SHOULDER]}
    (failure,) = project.run(exports=[*exports, unfit], status=2, **keys)["failures"]
    assert (failure["stage"], "has no depth" in failure["error"]) == ("unfit_shards", True)
    assert sum(activity.startswith("convert") for activity in passes) == 1
    project.run("alone", exports=exports[:1], **keys)
    assert truth.checksums(project.export()) == truth.checksums(project.export(recipe="alone"))


@pytest.mark.parametrize("flags", [["--video-check", "structure"], ["--no-video"], ["--cameras", "wrist_camera_l"]])
def test_a_mask_spares_only_the_videos_that_were_decoded_for_it(houses, tmp_path, flags):
    folder = houses / RBY1 / "part1"
    assert cli("validate", folder, "--json", *flags).json["valid"] == 2
    assert [each["reason"] for each in convert(folder, tmp_path / "out", "cosmos")["rejections"]] == ["video_damaged"]


def test_an_unreadable_source_file_is_named_in_the_export_and_an_empty_one_replaces_nothing(houses, tmp_path):
    folder, out = STORED[1].h5(houses).parent, tmp_path / "out"
    STORED[1].h5(houses).write_bytes(b"cut")
    assert convert(folder, out, "cosmos")["unreadable_files"] == 1
    assert "trajectories_batch_1_of_2.h5" in json.loads((out / "export.json").read_text())["unreadable_files"][0]
    STORED[3].video(houses, WRIST).unlink()
    error = convert(folder, out, "cosmos", status=1)["error"]
    assert all(words in error for words in ("earlier export stays", "1 video_missing, such", "1 h5_unreadable, such"))
    assert truth.serials_in_cosmos(out) == {3}


def test_what_an_interrupted_conversion_to_another_format_left_is_removed(house, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("molmo_assets.pipeline.convert.publish_export", lambda *_: sys.exit(9))
        cli("convert", house, tmp_path, "--format", "radym", status=9)
    assert (tmp_path / "views").exists()
    convert(house, tmp_path, "cosmos")
    assert not (tmp_path / "views").exists()
