"""A quota's shards share files."""

import hashlib
import os
from itertools import chain
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.digests import fingerprint
from molmo_assets.pipeline.exporting import gathering, publish
from molmo_assets.pipeline.exporting.gathering import cuts
from tests.support.commands import Project, cli
from tests.support.disk import decay
from tests.support.town import exported
from tests.support.village import QUICK, as_a_trainer_sees

FORMATS = ["webdataset", "cosmos", "lerobot"]
APART = [[0], [1], [2], [3]]


def quota(episodes, exports=("cosmos",), **keys):
    return QUICK | {"select": {"episodes": episodes, "per_house": 1}, "exports": list(exports)} | keys


def fresh(project, executor, **keys):
    (other := Project(project.folder / f"fresh{len(list(project.folder.iterdir()))}")).folder.mkdir()
    other.bare(executor, **keys)
    return other


def payloads(project, name):
    files = (path for pattern in ("*.tar", "*.mp4", "data/*/*.parquet") for path in project.export(name).rglob(pattern))
    return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)


def seen(project, name="cosmos"):
    return as_a_trainer_sees(project.export(name).parent)


def test_shards_share_the_files_that_one_shard_would_fill_and_an_edit_converts_no_other(village, project, executor):
    village(train=[list(chain(*APART))])
    together = fresh(project, executor, **quota(4, FORMATS))
    village(train=APART)
    project.bare(executor, **quota(3, FORMATS))
    work = project.bare(executor, **quota(4, FORMATS))
    for name, files in zip(FORMATS, (1, 4, 2), strict=True):
        assert (work[f"{name}_shards"], len(payloads(project, name))) == (1, files)
        assert payloads(project, name) == payloads(together, name)
    assert cli("verify", project.home / "exports", "--json", "--num-workers", 1).json["ok"]
    assert project.bare(executor, **quota(4, FORMATS)) == {}
    assert len(list((project.home / "exports").rglob("*.tar"))) == 5

    assert project.bare(executor, **quota(1, FORMATS)).keys() == {"selection", "catalog", *FORMATS}
    alone = fresh(project, executor, **quota(1, FORMATS))
    assert [seen(project, name) for name in FORMATS] == [seen(alone, name) for name in FORMATS]


def test_damage_is_not_copied_on_and_a_shared_file_is_rebuilt(village, project, executor):
    village(train=APART)
    project.bare(executor, **quota(3))
    decay(next(project.export().glob("*/video/*.tar")))
    assert project.bare(executor, **quota(4))["cosmos_shards"] == 4
    assert seen(project) == seen(fresh(project, executor, **quota(4)))


@pytest.mark.parametrize("at", [1, 8])
def test_an_interrupt_while_files_are_shared_out_loses_nothing(village, project, executor, at):
    def gather_until_struck(*arguments):
        renames = iter(range(at))

        def replace(*paths, replace=os.replace):
            if next(renames, None) is None:
                raise KeyboardInterrupt
            return replace(*paths)

        with mock.patch.object(os, "replace", replace):
            return gathering.gather_files(*arguments)

    village(train=APART)
    project.bare(executor, **quota(3))
    with mock.patch.object(publish, "gather_files", gather_until_struck), pytest.raises(KeyboardInterrupt):
        project.bare(executor, **quota(4))
    assert project.bare(executor, **quota(4))["cosmos_shards"] <= 1
    assert (len(exported(project)), len(payloads(project, "cosmos"))) == (4, 4)
    assert cli("verify", project.export(), "--json", "--num-workers", 1).json["ok"]


@given(st.integers(1, 600), st.sampled_from([1, 2, 5, 10]), st.integers(0, 9))
def test_files_are_at_least_half_full(count, size, seed):
    runs = list(cuts([size] * count, [fingerprint(seed, number) for number in range(count)], 100))
    assert list(chain(*runs)) == list(range(count))
    assert all(min(50, count * size) <= len(run) * size <= 100 for run in runs)


def test_a_new_shard_moves_few_files():
    def files(keys):
        return {tuple(keys[run.start : run.stop]) for run in cuts([2] * len(keys), list(map(fingerprint, keys)), 100)}

    keys = list(range(0, 2000, 2))
    moved = [len(files(sorted([*keys, new])) - files(keys)) for new in range(1, 2000, 100)]
    assert (len(files(keys)) > 20, sum(moved) / len(moved) < 2) == (True, True)
