"""`run`, `status` and `plan` agree on whether an export is up to date, and a run mends it."""

import json
import shutil

import pytest

from molmo_assets.demo.sample import FRANKA
from molmo_assets.engine.job import Job
from molmo_assets.formats.radym import Radym
from molmo_assets.io.home import Home
from molmo_assets.recipe.reading import read_recipe
from tests.support.commands import cli
from tests.support.disk import decay
from tests.support.interrupts import interrupted_in_publishing
from tests.support.town import VALID, exported
from tests.support.village import QUICK, as_a_trainer_sees

RADYM = QUICK | {"exports": ["radym"]}


def videos(project, split="train"):
    return sorted(project.export("radym", split=split).rglob("*.mp4"))


def verdicts(project, **keys):
    return project.status()["exports"][0]["up_to_date"], project.plan(**keys)["exports"][0]["up_to_date"]


@pytest.mark.parametrize("accident", ["another recipe has the shard", "state is lost"])
def test_dropped_episodes_leave_the_export(project, village, executor, accident):
    village(train=[[0], [1]])
    project.bare(executor, **RADYM)
    job = Job.load(Home(project.home), read_recipe(project.folder / "mugs.yaml"))
    if accident == "state is lost":
        shutil.rmtree(project.home / "state")
    with job.lock(f"{FRANKA}/train/00001"):
        project.bare(executor, source={"max_shards": 1}, **RADYM)
    assert len(videos(project)) == len(exported(project, "radym")) == len(VALID)
    assert not list(project.home.rglob("*.set-aside"))


@pytest.mark.parametrize("format", ["radym", "cosmos"])
def test_files_that_were_never_published_go_though_state_is_lost(project, village, executor, format):
    keys = QUICK | {"exports": [format]}
    village(train=[[0], [1]])
    project.bare(executor, source={"max_shards": 1}, **keys)
    before = as_a_trainer_sees(project.export(format).parent)
    with interrupted_in_publishing(0):
        project.bare(executor, **keys)
    shutil.rmtree(project.home / "state")
    project.bare(executor, source={"max_shards": 1}, **keys)
    assert as_a_trainer_sees(project.export(format).parent) == before


def test_the_trainers_folder_loses_them_too_when_state_is_lost(project, village, executor):
    village(train=[[0], [1]])
    project.bare(executor, select={"where": "success"}, **RADYM)
    shutil.rmtree(project.home / "state")
    project.bare(executor, source={"max_shards": 1}, select={"where": "success"}, **RADYM)
    assert [path.parent.name for path in (project.home / "trainer").rglob("*.h5")] == ["house_0"]


def test_decay_that_verify_finds_is_rebuilt_by_the_next_run(project, village, executor):
    village(train=[[0], [1]])
    project.bare(executor, **RADYM)
    content = videos(project)[0].read_bytes()
    decay(videos(project)[0])
    assert verdicts(project, **RADYM) == (True, True)
    assert "Run its recipe" in cli("verify", project.export("radym"), status=1).out
    assert verdicts(project, **RADYM) == (False, False)
    report = project.run(**RADYM)
    assert (report["work"]["radym_shards"], report["bytes_fetched"], videos(project)[0].read_bytes()) == (1, 0, content)


def test_decay_that_publishing_finds_is_rebuilt_by_the_same_run(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **RADYM)
    content = videos(project)[0].read_bytes()
    decay(videos(project)[0])
    shutil.rmtree(project.home / "state/recipes/mugs/verified")
    (project.export("radym") / "export.json").unlink()
    assert (project.run(**RADYM)["failures"], videos(project)[0].read_bytes()) == ([], content)


def test_an_export_that_fails_verification_stays_failed(project, village, monkeypatch):
    village(train=[[0]])
    monkeypatch.setattr(Radym, "checks", lambda *_: 1 / 0)
    for _ in range(2):
        assert "mispaired" in project.run(status=1, **RADYM)["failures"][0]["error"]
        assert (project.status()["state"], verdicts(project, **RADYM)) == ("failed", (False, False))


def test_a_stray_is_set_aside_and_other_files_of_the_user_stay(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **RADYM)
    stray, notes = videos(project)[0].with_name("mine.mp4"), project.export("radym") / "notes.txt"
    for path in (stray, notes):
        path.write_text("mine")
    assert str(stray) in project.status()["exports"][0]["why_not"]
    (warning,) = (each for each in project.run(**RADYM)["warnings"] if "mine.mp4" in each)
    (kept,) = project.home.rglob("mine.mp4*")
    assert (str(kept) in warning, kept.read_text(), notes.exists(), len(videos(project))) == (True, "mine", True, 3)


def test_a_dropped_split_leaves_the_mirror_and_what_is_not_ours_stays(project, village, executor, tmp_path):
    village(train=[[0]], val=[[6]])
    keys = QUICK | {"exports": [{"format": "radym", "to": str(tmp_path / "mirror")}]}
    project.bare(executor, source={"splits": ["train", "val"]}, **keys)
    shutil.copytree(tmp_path / "mirror/val", tmp_path / "mirror/backup")
    (tmp_path / "mirror/README").write_text("mine")
    project.bare(executor, **keys)
    assert sorted(path.name for path in (tmp_path / "mirror").iterdir()) == ["README", "backup", "train"]
    assert not project.export("radym", split="val").exists()


def test_a_card_that_was_cut_before_its_mark_is_not_taken_for_the_users(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **RADYM)
    whole = (card := project.export("radym") / "README.md").read_bytes()
    for left, wanted in ((b"", whole), (whole[:30], whole), (b"Mine.", b"Mine.")):
        card.write_bytes(left)
        project.bare(executor, **RADYM)
        assert card.read_bytes() == wanted


def test_export_json_names_the_present_source(project, village, executor):
    commit = village(train=[[0]])
    project.bare(executor, **RADYM)
    assert "radym_shards" not in project.bare(executor, source={"revision": commit}, **RADYM)
    assert project.document("radym")["source"]["revision"] == commit


def test_a_house_that_moves_to_another_shard_stops_no_recipe(project, village, executor):
    village(train=[[0], [1, 2]])
    for name in ("mugs", "other"):
        project.bare(executor, name, **RADYM)
    village(train=[[0, 1], [2]])
    project.bare(executor, "other", source={"max_shards": 1}, **RADYM)
    assert sorted({house for house, _ in exported(project, "radym", "other")}) == [0, 1]
    assert len({row["episode_id"] for row in project.catalog()}) == len(project.catalog()) == 12


def test_an_export_waits_for_a_shard_that_fails_and_a_run_says_so(project, town, village, executor):
    village(train=[[0], [1]])
    project.bare(executor, **RADYM)
    before = project.document("radym")
    for shards, why in (([[0], [1], [2]], "nothing to add"), ([[0], [1, 3], [2]], "would drop episodes")):
        village(train=shards)
        town.faults.clear()
        town.fail((418, {}), where=f"0000{2 if why == 'nothing to add' else 1}.tar", times=99)
        assert why in project.run(status=1, **RADYM)["exports"][0]["why_not"]
        assert project.document("radym") == before


def test_an_unknown_format_has_its_checksums_checked(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **RADYM)
    listing = project.export("radym") / "export.json"
    listing.write_text(json.dumps(project.document("radym") | {"format": "zarr", "layout_version": 7}))
    assert "its format, zarr, is unknown" in cli("verify", listing.parent).err
    decay(videos(project)[0])
    assert "its checksum has changed" in cli("verify", listing.parent, status=1).out


def test_status_sees_a_lost_raw_file_and_an_edit_of_the_users_own_file(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **RADYM)
    project.recipe(**RADYM | {"exports": [{"format": "radym", "frame_stride": 2}]})
    assert project.status()["state"] == "incomplete"
    (project.folder / "mugs.yaml").write_text("name: mugs\nsorce: {}")
    assert f"{project.folder / 'mugs.yaml'}, line 2" in cli("status", "--home", project.home).err
    (project.folder / "mugs.yaml").unlink()
    assert project.status()["state"] == "up to date"
    next(project.home.glob("raw/**/*.mp4")).unlink()
    assert project.status()["state"] == "incomplete"


def test_an_edit_of_the_homes_copy_holds_until_the_original_is_edited(project, village, executor):
    village(train=[[0]])
    project.bare(executor, **RADYM)
    copy = project.home / "recipes/mugs.yaml"
    copy.write_text(copy.read_text().replace("radym", "cosmos"))
    assert project.status()["exports"][0]["format"] == "cosmos"
    project.recipe(**QUICK, exports=["lerobot"])
    assert project.status()["exports"][0]["format"] == "lerobot"


def test_a_dropped_split_goes_even_without_its_listing_and_records(project, village, executor):
    village(train=[[0]], val=[[6]])
    project.bare(executor, source={"splits": ["train", "val"]}, **RADYM)
    shutil.rmtree(project.home / "state")
    (project.export("radym", split="val") / "export.json").unlink()
    project.bare(executor, **RADYM)
    assert videos(project, "val") == []


def test_decay_that_verify_finds_in_a_mirror_is_mended(project, village, executor, tmp_path):
    village(train=[[0]])
    keys = QUICK | {"exports": [{"format": "radym", "to": str(tmp_path / "mirror")}]}
    project.bare(executor, **keys)
    decay(next((tmp_path / "mirror").rglob("*.mp4")))
    cli("verify", tmp_path / "mirror", status=1)
    project.bare(executor, **keys)
    assert cli("verify", tmp_path / "mirror", "--json").json["ok"]


def test_status_sees_a_changed_folder_and_names_an_export_that_is_left_behind(project, house, executor, tmp_path):
    source = {"folder": str(folder := shutil.copytree(house, tmp_path / "houses"))}
    project.bare(executor, source=source, **QUICK)
    project.bare(executor, source=source, **RADYM)
    assert project.status()["state"] == "up to date"
    assert f"{project.export().parent} is of no export" in cli("status", "--home", project.home).out
    next(folder.rglob("*.mp4")).unlink()
    assert (project.status()["state"], *verdicts(project, source=source, **RADYM)) == ("incomplete", False, False)
    shutil.rmtree(folder)
    assert "is not a folder" in project.status()["exports"][0]["why_not"]
