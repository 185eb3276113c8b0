"""People's own folders as a source."""

import io
import json
import os
import shutil
import zipfile

import numpy as np
import pytest

from tests.support.commands import cli, convert
from tests.support.editing import edit, edit_scene, replace
from tests.support.radym import Marked
from tests.support.truth import SHOULDER, STORED, WRIST

LATIN_1 = os.fsdecode(b"caf\xe9")
CLIPS = {"format": "radym", "configs": None}


def terms(project, *arguments):
    return [project.document(*arguments)[key] for key in ("licence", "credit")]


@pytest.fixture
def own(house, project):
    """House 7, as the simulator leaves it: in no part's folder."""
    shutil.copytree(STORED[5].h5(house).parent, project.folder / "own/house_7")
    return {"folder": "own", "configs": None}


def test_an_export_has_its_sources_own_licence_and_credit_or_none(own, house, project, executor):
    card = project.export("lerobot") / "README.md"
    project.bare(executor, source=own, exports=["lerobot"])
    assert (terms(project, "lerobot"), "license" in card.read_text(), "Ai2" in card.read_text()) == (
        [None, None],
        False,
        False,
    )
    work = project.bare(executor, source=own | {"licence": "CC-BY-4.0", "credit": "By our lab."}, exports=["lerobot"])
    assert (work, terms(project, "lerobot")) == ({"lerobot": 1}, ["CC-BY-4.0", "By our lab."])
    assert "license: cc-by-4.0\n" in card.read_text()
    assert "## Licence and credit\n\nCC-BY-4.0\n\nBy our lab.\n\n<!--" in card.read_text()
    project.bare(executor, source={"folder": str(house)}, exports=["lerobot"])
    assert "As far as its source holds that data: Contains information from MolmoBot-data" in card.read_text()


def test_clips_have_no_credit_unless_they_are_an_export_that_had_one(house, project, executor):
    Marked(1).write(project.folder / "clips")
    project.bare(executor, source=CLIPS | {"folder": "clips"})
    assert terms(project) == [None, None]
    convert(house, project.folder / "exported", "radym", "--cameras", SHOULDER)
    project.bare(executor, source=CLIPS | {"folder": "exported/views"})
    assert "Allen Institute" in terms(project)[1]


@pytest.mark.parametrize("home", ["molmo-home", "."])
@pytest.mark.parametrize("layout", ["molmobot", "radym"])
def test_a_folder_that_holds_the_home_never_takes_its_output_for_source(own, project, executor, home, layout):
    Marked(1).write(project.folder / "clips")
    project.home = project.folder / home
    keys = {"source": own | {"folder": ".", "format": layout}, "exports": [{"format": "radym", "to": "mirror"}]}
    project.bare(executor, **keys)
    assert (project.bare(executor, **keys), project.document("radym")["counts"]["episodes"]) == ({}, 1)


@pytest.mark.parametrize(
    "name", [f"{LATIN_1}/trajectories_batch_1_of_1.h5", f"{LATIN_1}/house_8/traj.h5", f"house_8/traj{LATIN_1}.h5"]
)
def test_a_name_that_is_not_utf8_costs_only_what_bears_it(own, project, name):
    (path := project.folder / "own" / name).parent.mkdir(parents=True)
    shutil.copy(project.folder / "own/house_7/trajectories_batch_1_of_1.h5", path)
    report = project.run(source=own, cameras=[SHOULDER])
    assert (report["valid"], report["unreadable_files"]) == (1, 1)
    assert "is not UTF-8. Rename it" in project.document()["unreadable_files"][0]
    checked = cli("validate", project.folder / "own", "--no-video", "--json").json
    assert (checked["valid"], checked["unreadable_files"]) == (2, 1)
    assert "is not UTF-8" in cli("repair", project.folder / "own", status=1).err


def test_a_source_home_or_export_below_such_a_name_is_refused_with_the_remedy(own, project):
    folder = (project.folder / "own").rename(project.folder / LATIN_1)
    assert "not UTF-8. Rename that folder" in cli("status", "--home", folder / "home", status=2).err
    assert "not UTF-8. Rename that folder" in cli("validate", folder, status=2).err
    assert "not UTF-8. Rename that folder" in convert(project.folder, folder / "out", "cosmos", status=2)["error"]


def claim_ten_billion_rows(root):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**10, 4, 4)})
    with zipfile.ZipFile(Marked(2).path(root, "pose"), "w") as npz:
        for name in ("inds.npy", "data.npy"):
            npz.writestr(name, header.getvalue())


def rename_to_latin_1(root):
    for path in list(root.rglob("clip2.*")):
        path.rename(path.with_stem(LATIN_1))


@pytest.mark.parametrize(
    ("spoil", "cause"), [(claim_ten_billion_rows, "the limit is"), (rename_to_latin_1, "not UTF-8")]
)
def test_an_odd_clip_costs_one_episode(project, spoil, cause):
    for serial in (1, 2):
        Marked(serial).write(project.folder / "clips")
    spoil(project.folder / "clips")
    assert project.run(source=CLIPS | {"folder": "clips"})["valid"] == 1
    assert [cause in row["detail"] for row in project.catalog() if not row["valid"]] == [True]


def huge_numbers(group):
    edit_scene(group, policy_dt_ms=10**400)
    replace(group, "obs/extra/tcp_pose", np.full((58, 7), 1e300) * (-1) ** np.arange(58)[:, None])


def test_an_episode_without_a_usable_step_has_the_rate_of_the_others(house, tmp_path):
    edit(STORED[5], root := shutil.copytree(house, tmp_path / "houses"), huge_numbers)
    assert convert(root, tmp_path / "out", "lerobot", "--cameras", WRIST)["episodes"] == 2
    assert json.loads((tmp_path / "out/export.json").read_text())["groups"][0]["fps"] == [1000 / 66]


def huge_type(group):
    del group["obs/extra/tcp_pose"]
    group.create_dataset("obs/extra/tcp_pose", (58, 7), "S10000000", chunks=(1, 1))


@pytest.mark.parametrize("change", [huge_numbers, huge_type])
def test_a_huge_step_or_hand_pose_costs_only_the_export_that_needs_it(house, tmp_path, change):
    edit(STORED[5], root := shutil.copytree(house, tmp_path / "houses"), change)
    assert convert(root, tmp_path / "joints", "lerobot", "--cameras", SHOULDER)["episodes"] == 1
    assert json.loads((tmp_path / "joints/meta/info.json").read_text())["fps"] == 15
    refused = convert(root, tmp_path / "hands", "cosmos", "--cameras", SHOULDER, "--state", "end_effector", status=2)
    assert "1 state_missing, such as" in refused["error"]
