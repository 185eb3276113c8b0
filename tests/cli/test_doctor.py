import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.support.commands import cli


@pytest.fixture(autouse=True)
def ample_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))


def register(project, **keys):
    (project.home / "recipes").mkdir(parents=True, exist_ok=True)
    shutil.move(project.recipe(**keys), project.home / "recipes/mugs.yaml")


def doctor(project, status=0):
    report = cli("doctor", "--home", project.home, "--json", status=status).json
    assert report["ok"] == (status == 0)
    assert all(bool(each["remedy"]) == (each["state"] != "ok") for each in report["findings"])
    return {f"{each['check']} {each['subject']}".strip(): each for each in report["findings"]}


def broken(project):
    return {name: each for name, each in doctor(project, status=1).items() if each["state"] == "broken"}


def test_a_sound_machine_passes_and_the_token_is_used_but_never_shown(hub, project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    result = cli("doctor", "--home", project.home)
    for line in ("decoder pyav: av is installed", "executor local", "token: Found in HF_TOKEN", "hub allenai", "disk"):
        assert f"ok       {line}" in result.out
    assert "hf_secret" not in result.out + result.err + str(doctor(project))
    assert hub.requests[0].headers["Authorization"] == "Bearer hf_secret"
    assert not project.home.exists()


def test_no_hub_is_a_failure_only_for_a_recipe_that_needs_it(project):
    register(project, source={"repo": "molmo-assets/synthetic-sample"})
    assert doctor(project)["hub allenai/molmobot-data"]["state"] == "warning"
    register(project)
    ((name, finding),) = broken(project).items()
    assert (name, finding["detail"]) == ("hub allenai/molmobot-data", "127.0.0.1:9 cannot be reached.")
    assert "HF_ENDPOINT" in finding["remedy"]


def test_a_garbled_or_refused_token_is_not_shown_either(hub, project, monkeypatch):
    register(project)
    monkeypatch.setenv("HF_TOKEN", "hf_secret\N{EM DASH}")
    assert list(found := broken(project)) == ["token"]
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.fail((401, {}), "/revision/")
    assert "token is valid" in (refused := broken(project))["hub allenai/molmobot-data"]["remedy"]
    assert "hf_secret" not in str([found, refused])


def test_a_gpu_is_listed_and_its_lack_is_a_failure_only_for_nvdec(hub, project, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert doctor(project)["gpu"]["state"] == "warning"
    register(project, compute={"decoder": "nvdec"})
    assert "driver" in broken(project)["gpu"]["remedy"]
    register(project)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'A card, 80 MiB, 1.0'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert doctor(project)["gpu"]["detail"] == "A card, 80 MiB, 1.0"


def test_a_recipes_cluster_and_a_broken_recipe_are_reported(hub, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    register(project, compute={"executor": "ray", "address": "127.0.0.1:9"})
    (project.home / "recipes/bad.yaml").write_text("name: bad")
    found = broken(project)
    assert list(found) == ["recipe", "executor mugs"]
    assert "molmo-assets[ray]" in found["executor mugs"]["remedy"]


@pytest.mark.parametrize(("free", "state"), [(10**9, "warning"), (10**6, "broken")])
def test_little_free_disk_is_said(hub, project, monkeypatch, free, state):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert doctor(project, status=int(state == "broken"))["disk"]["state"] == state
