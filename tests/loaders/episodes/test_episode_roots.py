"""EpisodeDataset on a recipe in a home, and on the hub."""

import gc
import threading
from itertools import islice

import pyarrow.parquet as pq
import pytest

from molmo_assets import EpisodeDataset, MolmoAssetsError
from molmo_assets.core.errors import UsageError
from molmo_assets.demo.sample import FRANKA
from molmo_assets.io.home import Home
from molmo_assets.loaders.episodes.steps import OpenEpisode
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import register
from tests.support.hubs import REPO
from tests.support.truth import FRANKA_TRAIN, STORED, WRIST, read_joint_mark, read_mark, serial_of
from tests.support.village import QUICK


def steps_of(dataset):
    return sorted((sample["episode_id"], sample["step"]) for sample in dataset)


def ids_in(project, split):
    return set(pq.read_table(project.export(split=split) / "episodes.parquet")["episode_id"].to_pylist())


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    gc.collect()
    for thread in (each for each in threading.enumerate() if each.name.startswith("fetch-ahead")):
        thread.join(timeout=2)


def test_a_recipe_gives_what_it_exports(project, executor, village):
    village(train=[[0, 1, 2], [3, 4]])
    (project.folder / "mine.py").write_text(
        "def late(episode):\n    return episode.select(range(5, len(episode)))\n\ndef number(episode) -> int:\n    return episode.ref.traj\n"
    )
    select = {"where": "success", "holdout": {"by": "house", "share": 0.4}}
    keys = QUICK | {"select": select, "transforms": ["mine:late"], "columns": {"number": "mine:number"}}
    project.bare(executor, **keys)
    for split in ("train", "heldout"):
        samples = list(EpisodeDataset(project.home, recipe=project.recipe(**keys), split=split))
        assert (
            steps_of(samples) == [(each, step) for each in sorted(ids_in(project, split)) for step in range(13)] != []
        )
        for sample in samples:
            assert list(sample["images"]) == [WRIST]
            assert read_mark(sample["images"][WRIST][0])[::2] == read_joint_mark(sample["state"][0, 0])
            assert read_joint_mark(sample["state"][0, 0])[1] == sample["step"] + 5
    narrowed = EpisodeDataset(project.home, recipe=project.recipe(**keys), where="number = 3", cameras=[])
    assert {read_joint_mark(sample["state"][0, 0])[0] for sample in narrowed} == {4}


def test_a_recipe_that_is_not_as_it_was_run_is_refused(project, hub, executor):
    keys = QUICK | {"exports": [], "source": {"max_shards": 1}}
    project.bare(executor, **keys)
    register(read_recipe(project.recipe(**keys)), Home(project.home))
    valid = {serial_of(row) for row in project.catalog() if row["valid"]}
    assert len(EpisodeDataset(project.home)) == sum(STORED[serial].motion.steps - 2 for serial in valid)
    with pytest.raises(UsageError, match=r"has no recipe 'mug'. Did you mean 'mugs'"):
        EpisodeDataset(project.home, recipe="mug")
    for edit, words in (
        ({"select": {"where": "success"}}, r"has not validated .* Run `molmo-assets run .*mugs.yaml"),
        ({"source": {}}, "has not been run as it is now"),
        ({"keep_raw": False}, "not on disk"),
    ):
        project.recipe(**keys | edit)
        with pytest.raises(UsageError, match=words):
            EpisodeDataset(project.home, recipe="mugs")


def test_the_hub_gives_a_folders_samples_once_over_all_ranks_and_then_from_its_cache(hub, sample_houses):
    options = {"config": FRANKA, "cameras": [WRIST], "size": (24, 48), "on_error": "skip"}

    def facts(samples):
        return sorted(
            (each["episode_id"], each["step"], each["action"].tobytes(), each["images"][WRIST].tobytes())
            for each in samples
        )

    ranks = [EpisodeDataset(REPO, **options, rank=rank, world_size=2) for rank in range(2)]
    assert facts(sample for each in ranks for sample in each) == facts(
        folder := EpisodeDataset(sample_houses, **options)
    )
    assert sum(each.skipped for each in ranks) == folder.skipped == 1
    hub.requests.clear()
    assert {read_joint_mark(sample["state"][0, 0])[0] for sample in ranks[0]} & FRANKA_TRAIN
    assert hub.requests == []
    assert ranks[0].stats["state"]["mean"] == pytest.approx(folder.stats["state"]["mean"])
    with pytest.raises(TypeError, match="give `even`"):
        len(ranks[0])
    with pytest.raises(UsageError, match="several configs"):
        EpisodeDataset(REPO)


def test_the_first_samples_wait_for_one_package_and_the_cache_keeps_to_its_limit(town, tmp_path):
    dataset = EpisodeDataset(REPO, cameras=[], where="traj < 2", cache="7MB", cache_dir=tmp_path)
    samples = iter(dataset)
    assert not any(request.is_for_shard_bytes for request in town.requests)
    first = next(samples)
    assert sum(request.is_for_shard_bytes for request in town.requests) == 1
    seen, sizes = [first], []
    for sample in samples:
        seen.append(sample)
        sizes.append(sum(int(entry.name.partition("-")[2]) for entry in tmp_path.glob("packages-1/*-*")))
    assert len(set(steps_of(seen))) == len(seen) == 12 * 2 * 18
    assert max(sizes) <= 7_000_000 < 12 * min(sizes)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= 7_000_000


def test_an_open_episode_outlives_its_eviction(town, tmp_path, monkeypatch):
    def after_eviction(*arguments, sample=OpenEpisode.sample):
        for video in tmp_path.glob("*/*/whole/house_0/*.mp4"):
            video.unlink()
        return sample(*arguments)

    monkeypatch.setattr(OpenEpisode, "sample", after_eviction)
    dataset = EpisodeDataset(REPO, cameras=WRIST, cache_dir=tmp_path, shuffle=False)
    assert [read_mark(each["images"][WRIST][0])[2] for each in islice(dataset, 18)] == list(range(18))


def test_a_repo_resumes_and_has_its_length_measured_for_even_ranks(town):
    dataset = EpisodeDataset(REPO, cameras=[], even="pad", rank=1, world_size=2)
    assert len(dataset) == pytest.approx(12 * 4 * 18 / 2, rel=0.03)
    samples = iter(dataset)
    list(islice(samples, 300))
    state, rest = dataset.state_dict(), [(each["episode_id"], each["step"]) for each in samples]
    dataset.load_state_dict(state)
    assert [(each["episode_id"], each["step"]) for each in dataset] == rest != []


def test_a_damaged_package_is_skipped_but_a_hub_that_fails_is_not(village, town):
    village(train=[[0, 1]])
    town.fail((402, {}))
    with pytest.raises(MolmoAssetsError, match="allowance is used up"):
        list(EpisodeDataset(REPO, cameras=[], on_error="skip"))
    town.fail("garble", times=2)
    dataset = EpisodeDataset(REPO, cameras=[], where="traj = 0", on_error="skip", shuffle=False)
    assert (len(list(dataset)), dataset.skipped) == (18, 1)


def test_a_misspelt_camera_does_not_stream_the_whole_repo(town):
    with pytest.raises(UsageError, match=r"No episode so far fits.* Did you mean 'wrist_camera_zed_mini'"):
        list(EpisodeDataset(REPO, cameras=["wrist_camera_zed"], on_error="skip"))
