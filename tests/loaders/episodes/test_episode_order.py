from collections import Counter
from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.loaders.episodes.order import Order, Row
from molmo_assets.loaders.shares import WorkerSlot, apportion

ALONE, LANE_BYTES = WorkerSlot(0, 1), 9_000_000


def order_of(*sizes, weights=None, shuffle=True, seed=0, memory=10**9, cached_units=None):
    rows = [Row(np.array(each), LANE_BYTES, cached_units) for each in sizes]
    totals = list(map(sum, sizes))
    return Order(rows, apportion(sum(totals), weights) if weights else totals, shuffle, bool(weights), seed, memory)


def steps(order, epoch=0, seat=ALONE, taken=0):
    return [(piece.root, piece.unit, tick) for piece, tick in order.share(epoch, seat, taken)]


SIZES = st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=12), min_size=1, max_size=3)
OPTIONS = st.fixed_dictionaries(
    {"shuffle": st.booleans(), "seed": st.integers(0, 9), "cached_units": st.sampled_from([None, 0, 99])}
)


@given(SIZES, st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), OPTIONS)
def test_each_step_comes_once_over_any_ranks_and_workers(sizes, ranks, workers, epoch, options):
    order = order_of(*sizes, **options)
    by_rank = [
        [step for worker in range(workers) for step in steps(order, epoch, WorkerSlot(rank, ranks, worker, workers))]
        for rank in range(ranks)
    ]
    every = [
        (root, unit, tick) for root, own in enumerate(sizes) for unit, size in enumerate(own) for tick in range(size)
    ]
    assert sorted(step for own in by_rank for step in own) == every
    assert np.ptp(list(map(len, by_rank))) <= 1


@given(SIZES, OPTIONS, st.booleans(), st.data())
def test_a_share_can_be_entered_anywhere(sizes, options, is_weighted, data):
    order = order_of(*sizes, weights=[3, 1, 2][: len(sizes)] if is_weighted else None, **options)
    whole = steps(order, 1)
    taken = data.draw(st.integers(0, len(whole)))
    assert steps(order, 1, taken=taken) == whole[taken:]


@given(SIZES, OPTIONS)
def test_a_piece_is_read_from_front_to_back(sizes, options):
    read = {}
    for piece, tick in order_of(*sizes, **options).share(0, ALONE):
        read.setdefault(piece, []).append(tick)
    assert all(ticks == list(piece.ticks) for piece, ticks in read.items())


def test_batches_hold_many_episodes_and_steps_from_all_through_them_from_first_to_last():
    for sizes in ([218] * 256, np.random.default_rng(0).integers(49, 413, 256).tolist()):
        drawn = np.array(steps(order_of(sizes)))
        batches = drawn[: len(drawn) // 64 * 64].reshape(-1, 64, 3)
        episodes = [len(set(batch[:, 1])) for batch in batches]
        assert np.mean(episodes) >= 42 and np.mean(episodes[:3]) >= 40 and np.mean(episodes[-3:]) >= 40
        for batch in (*batches[:3], *batches[-3:]):
            quarters = Counter(4 * tick // sizes[unit] for _, unit, tick in batch)
            assert len(quarters) == 4 and min(quarters.values()) >= 6


def test_no_more_episodes_are_open_than_memory_has_room_for():
    opened, most = set(), 0
    for piece, tick in order_of([50] * 400, [70] * 300, memory=20 * LANE_BYTES).share(0, ALONE):
        opened.add(piece)
        most = max(most, len(opened))
        opened -= {piece} if tick == piece.ticks[-1] else set()
    assert 18 <= most <= 20


def test_weights_hold_in_every_stretch_and_a_large_root_goes_on_where_it_stopped():
    order = order_of([100] * 300, [80] * 5, weights=[3, 1])
    first, second = steps(order, 0), steps(order, 1)
    shares = np.array([root for root, _, _ in first[:30000]]).reshape(-1, 1000).mean(axis=1)
    assert np.abs(shares - 0.25).max() < 0.03
    assert len({step for step in first + second if step[0] == 0}) > 22_800 + 4000


def test_a_repo_starts_with_one_package_and_takes_up_the_others_one_by_one():
    order = order_of([900] * 500, cached_units=1400)
    for seat in (ALONE, WorkerSlot(1, 3, 1, 2)):
        units = [piece.unit for piece, _ in islice(order.share(0, seat), 40_000)]
        assert len(set(units[:128])) == 1
        assert len(set(units[:1000])) <= 8
        assert len(set(units[-64:])) >= 40
