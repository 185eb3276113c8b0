import gc
import json
import os
import tracemalloc
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molmo_assets import MolmoAssetsError, ShardDataset
from molmo_assets.core.errors import UsageError
from molmo_assets.loaders.shards.order import Order
from molmo_assets.loaders.shards.roots import ShardTar
from molmo_assets.loaders.shares import WorkerSlot
from tests.support.shards import drop_or_multiply, keys, names, write_set


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    return [write_set(folder / "a", [7, 1, 0, 15], "a"), write_set(folder / "b", [2, 4], "b")]


ALL = sorted(names(23, "a") + names(6, "b"))


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(0, 12),
    st.integers(0, 3),
)
def test_any_ranks_and_workers_share_an_epoch_exactly_and_evenly(counts, ranks, workers, shuffle, epoch):
    shards = [
        [ShardTar(None, f"{r}-{n}", size, None, False) for n, size in enumerate(root)] for r, root in enumerate(counts)
    ]
    order = Order(shards, list(map(sum, counts)), bool(shuffle), shuffle, 0)
    shares = [
        [
            [(span.shard.name, at) for span, at in order.share(epoch, WorkerSlot(r, ranks, w, workers))]
            for w in range(workers)
        ]
        for r in range(ranks)
    ]
    everything = [(shard.name, at) for root in shards for shard in root for at in range(shard.samples)]
    assert sorted(pick for rank in shares for share in rank for pick in share) == everything
    totals = [sum(map(len, rank)) for rank in shares]
    assert max(totals) - min(totals) <= 1


def test_without_shuffling_samples_come_as_stored(roots):
    samples = list(ShardDataset(roots))
    assert keys(samples) == names(23, "a") + names(6, "b")
    assert all(sample["text"] == sample["metas"]["of"] == sample["__key__"] for sample in samples)


@pytest.mark.parametrize("ranks", [2, 7, 40])
def test_ranks_get_each_sample_once_even_with_fewer_shards_than_ranks(roots, ranks):
    datasets = [ShardDataset(roots, shuffle=5, rank=rank, world_size=ranks) for rank in range(ranks)]
    shares = [keys(dataset) for dataset in datasets]
    assert sorted(key for share in shares for key in share) == ALL
    assert list(map(len, shares)) == list(map(len, datasets))


def test_the_rank_comes_from_torchrun(roots, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert keys(ShardDataset(roots)) == keys(ShardDataset(roots, rank=1, world_size=3)) != []


@pytest.mark.parametrize(
    ("even", "ranks", "each", "distinct"), [("pad", 4, 8, 29), ("drop", 4, 7, 28), ("pad", 40, 1, 29)]
)
def test_evened_ranks_repeat_or_leave_out_as_few_as_they_can(roots, even, ranks, each, distinct):
    shares = [keys(ShardDataset(roots, shuffle=5, rank=n, world_size=ranks, even=even)) for n in range(ranks)]
    assert set(map(len, shares)) == {each}
    assert len({key for share in shares for key in share}) == distinct


def test_ranks_stay_even_whatever_transforms_do(roots, caplog):
    def counts(even, transform):
        datasets = [ShardDataset(roots, rank=n, world_size=4, even=even, transforms=[transform]) for n in range(4)]
        return {(len(keys(dataset)), len(dataset)) for dataset in datasets}

    assert counts("pad", lambda sample: sample if sample["text"] == "a3" else None) == {(8, 8)}
    assert counts(13, drop_or_multiply) == {(13, 13)}
    assert not caplog.text
    assert counts("pad", lambda sample: [sample] * 2) == {(8, 8)}
    assert "cuts the epoch short" in caplog.text
    with pytest.raises(MolmoAssetsError, match="Every sample is damaged or dropped"):
        counts("pad", lambda _: None)
    with pytest.raises(UsageError, match="no sample in 100 epochs"):
        list(ShardDataset(roots[1], epochs=None, transforms=[lambda _: None]))


def test_the_order_follows_from_seed_and_epoch(roots):
    dataset = ShardDataset(roots, shuffle=8, seed=3)
    next(iter(dataset))
    first, second = keys(dataset), keys(dataset)
    assert sorted(first) == sorted(second) == ALL
    assert second != first != keys(ShardDataset(roots, shuffle=8, seed=4))
    assert keys(ShardDataset(roots, shuffle=8, seed=3, epochs=2)) == first + second
    assert keys(islice(ShardDataset(roots, shuffle=8, seed=3, epochs=None), 58)) == first + second
    dataset.set_epoch(1)
    assert (keys(dataset), dataset.epoch) == (second, 2)


def test_the_buffer_shuffles_inside_a_shard_and_ranks_trade_samples(tmp_path):
    dataset = ShardDataset(write_set(tmp_path, [200]), shuffle=50, rank=0, world_size=2)
    numbers = [int(key[1:]) for key in keys(dataset)]
    assert sum(numbers[n + 1] == numbers[n] + 1 for n in range(99)) < 15
    assert {int(key[1:]) for key in keys(dataset)} != set(numbers)


def test_weights_set_the_mixture_and_a_root_repeats_only_when_it_is_used_up(roots):
    drawn = keys(ShardDataset(roots, weights=[1, 3], shuffle=4, epochs=23))
    assert Counter(key[0] for key in drawn[:29]) == {"a": 7, "b": 22}
    assert {key[0] for key in drawn[:14]} == {key[0] for key in drawn[14:29]} == {"a", "b"}
    assert Counter(key for key in drawn if key[0] == "a") == dict.fromkeys(names(23, "a"), 7)
    assert {key[0] for key in keys(ShardDataset(roots, weights=[0, 1]))} == {"b"}


def test_transforms_run_in_order_and_keep_the_key(roots):
    def twice(sample):
        yield from ({"n": sample["n"]}, {"n": sample["n"] * 10})

    chain = [lambda s: {"n": int(s["text"][1:])}, twice, lambda s: s if s["n"] % 4 else None]
    got = [(sample["__key__"], sample["n"]) for sample in ShardDataset(roots[1], transforms=chain)]
    assert got == [("b1", 1), ("b1", 10), ("b2", 2), ("b3", 3), ("b3", 30), ("b5", 5), ("b5", 50)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": 6, "epochs": 2, "transforms": [drop_or_multiply]},
        {"shuffle": 100, "weights": [1, 2], "rank": 1, "world_size": 3, "epochs": None},
        {"shuffle": 3, "even": 25, "rank": 2, "world_size": 3, "epochs": 2, "transforms": [drop_or_multiply]},
    ],
)
def test_a_state_from_any_place_resumes_at_the_very_next_sample(roots, options):
    dataset = ShardDataset(roots, **options)
    states, samples = [json.dumps(dataset.state_dict())], []
    for sample in islice(dataset, 70):
        samples.append(sample)
        states.append(json.dumps(dataset.state_dict()))
    resumed = ShardDataset(roots, **options)
    for done, state in enumerate(states):
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(resumed.epoch)
        assert json.dumps(resumed.state_dict()) == state
        assert list(islice(resumed, 70 - done)) == samples[done:]
    assert max(map(len, states)) < 300


def test_a_look_at_the_first_sample_does_not_spend_a_loaded_state(roots):
    first, second = ShardDataset(roots), ShardDataset(roots)
    seen = keys(islice(first, 5))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert sorted(seen + keys(second)) == ALL


def test_a_transform_that_ends_up_dropping_everything_is_an_error_and_not_a_hang(roots):
    seen = set()

    def once(sample):
        return None if sample["__key__"] in seen else seen.add(sample["__key__"]) or sample

    with pytest.raises(MolmoAssetsError, match="cannot be evened out"):
        list(ShardDataset(roots, even=40, transforms=[once]))


def test_a_resume_decodes_only_one_sample_again(roots):
    dataset, decoded = ShardDataset(roots, shuffle=10), []
    list(islice(dataset, 20))
    resumed = ShardDataset(roots, shuffle=10, decoders={"text": decoded.append})
    resumed.load_state_dict(dataset.state_dict())
    assert (len(list(resumed)), len(decoded)) == (9, 10)  # A transform might have had more to make of the last one.


def test_a_state_between_epochs_fits_other_ranks_but_one_inside_an_epoch_does_not(roots):
    dataset, other = ShardDataset(roots, shuffle=4), ShardDataset(roots, shuffle=4, rank=0, world_size=2)
    list(dataset)
    other.load_state_dict(dataset.state_dict())
    assert other.epoch == 1
    next(iter(dataset))
    state = dataset.state_dict()
    for target, wrong, words in [
        (other, state, "world_size=1, but this dataset has 2"),
        (ShardDataset(roots[::-1], shuffle=4), state, "saved with shards="),
        (dataset, state | {"format_version": 2}, "later release"),
        (dataset, {"epoch": 1}, "not a ShardDataset's state"),
    ]:
        with pytest.raises(UsageError, match=words):
            target.load_state_dict(wrong)


def test_memory_and_open_files_do_not_grow(tmp_path):
    dataset, sizes = ShardDataset(write_set(tmp_path, [3] * 60), shuffle=1000, epochs=10), []
    files = len(os.listdir("/dev/fd"))  # noqa: PTH208
    tracemalloc.start()
    for number, _ in enumerate(dataset):
        if number % 180 == 90:
            gc.collect()
            # Paths intern their parts, and Python then makes its table of such names anew at any time.
            held = tracemalloc.take_snapshot().traces
            sizes.append(sum(each.size for each in held if each.size < 100_000 or "pathlib" not in str(each.traceback)))
            del held
            assert len(os.listdir("/dev/fd")) <= files  # noqa: PTH208
    tracemalloc.stop()
    assert len(sizes) == 10
    assert sum(sizes[5:]) < 1.2 * sum(sizes[:5]), sizes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1]}, "needs 2 numbers"),
        ({"weights": [1, float("nan")]}, "needs 2 numbers"),
        ({"weights": [1, 1e-9]}, "Root 1's weight"),
        ({"shuffle": True}, "the buffer's size"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"rank": 0}, "or neither"),
        ({"even": True}, "'pad', 'drop'"),
        ({"even": "drop", "rank": 0, "world_size": 30}, "too few"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"keys": ["txet"]}, "Did you mean 'text'"),
    ],
)
def test_wrong_arguments_are_explained(roots, options, words):
    with pytest.raises(UsageError, match=words):
        ShardDataset(roots, **options)
