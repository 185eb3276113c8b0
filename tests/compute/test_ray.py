from importlib.util import find_spec

import pytest

from molmo_assets.compute.cluster import Node, Request, request_for
from molmo_assets.recipe.settings import Recipe
from tests.support.cluster import run_confined

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
LATENTS = {"format": "cosmos", "latents": True}


@needs_ray
def test_on_a_real_cluster():
    status, output = run_confined(
        "-m", "pytest", "tests/compute/on_a_cluster.py", "-p", "no:cacheprovider", "--tb=short"
    )
    assert status == 0, output


@pytest.mark.parametrize(
    ("compute", "remedy"),
    [
        *(
            ({"executor": "ray", "address": a}, "write the HOST:PORT")
            for a in (None, "auto", "local", "127.0.0.1:99999")
        ),
        ({"address": "127.0.0.1:9"}, "Add `executor: ray`"),
        ({"gpus": 1}, "Add `executor: ray`"),
    ],
)
def test_a_cluster_is_named_in_full_or_not_at_all(project, compute, remedy):
    assert remedy in project.run(compute=compute, status=2)["error"]


@pytest.mark.parametrize(
    ("compute", "export", "gpus"),
    [
        ({}, "cosmos", [0, 0, 0]),
        ({"decoder": "nvdec"}, "cosmos", [0, 0.125, 0.125]),
        ({"decoder": "nvdec"}, LATENTS, [0, 0.125, 1]),
        ({"gpus": 0.5}, LATENTS, [0, 0, 0.5]),
        ({"gpus": 0}, LATENTS, [0, 0, 0]),
        ({"gpus": 0.25}, "cosmos", [0, 0.25, 0.25]),
    ],
)
def test_only_work_that_can_use_a_gpu_holds_one(compute, export, gpus):
    recipe = Recipe(name="a", source={"repo": "a/b"}, compute=compute, exports=[export])
    assert [request_for(recipe, work).gpus for work in ("files", "validate", "convert")] == gpus


def test_a_nodes_slots_are_whole_tasks_on_whole_cards():
    requests = [Request(), Request(17), Request(0.1), Request(1, 0.4), Request(8, 0.125)]
    assert [Node("", cpus=16, gpus=3).slots(request) for request in requests] == [16, 0, 160, 6, 2]
    assert Node("", cpus=16, gpus=0).slots(Request(1, 0.125)) == 0
