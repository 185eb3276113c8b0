"""A recipe that fits only some of its configs."""

from molmo_assets.core.progress import Progress
from molmo_assets.demo.motion import Motion
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import RBY1_OPEN, SampleBatch, write_houses

RBY1_PICK = "RBY1PickDataGenConfig"
SMALL = {"steps": 8, "scale": 0.1}
POSES = {"cameras": ["head_camera"], "exports": [{"format": "cosmos", "action": "ee_pose"}]}


def test_four_shards_that_do_not_fit_hide_no_config_that_does(hub, project, executor, tmp_path):
    doors = [
        SampleBatch(RBY1_OPEN, "train", 0, n, "1_of_1", (Motion(n + 1, "rby1", task="open", **SMALL),))
        for n in range(4)
    ]
    pick = SampleBatch(RBY1_PICK, "train", 0, 0, "1_of_1", (Motion(9, "rby1", **SMALL),))
    write_houses(tmp_path / "houses", [*doors, pick], executor, Progress())
    pack_repo(tmp_path / "houses", tmp_path / "repo", packages_per_shard=1)
    hub.publish(tmp_path / "repo")
    report = project.run(source={"configs": [RBY1_OPEN, RBY1_PICK]}, **POSES)
    assert (report["state"], report["exports"][0]["episodes"]) == ("up to date", 1)
    assert [each["reason"] for each in project.document()["skipped"]] == ["actions_wrong"] * 4


def test_an_earlier_export_of_wrong_actions_is_named(hub, project, executor, tmp_path):
    door = SampleBatch(RBY1_OPEN, "train", 0, 0, "1_of_1", (Motion(1, "rby1", task="open", **SMALL),))
    write_houses(tmp_path / "houses", [door], executor, Progress())
    source = {"folder": str(tmp_path / "houses"), "configs": [RBY1_OPEN]}
    project.run(source=source, cameras=["head_camera"])
    (failure,) = project.run(source=source, **POSES, status=2)["failures"]
    assert f"If {project.export()} was exported with this `action`" in failure["error"]
