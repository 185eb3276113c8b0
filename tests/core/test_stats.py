import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from molmo_assets.core.quantiles import RELATIVE_ERROR, ZERO_BELOW
from molmo_assets.core.stats import QUANTILES, Summaries, Summary

PIECES = st.lists(
    arrays(np.float64, st.tuples(st.integers(1, 30), st.just(2)), elements=st.floats(-1e6, 1e6)), min_size=1
)


def merged(pieces):
    total = Summary.of(pieces[0])
    for piece in pieces[1:]:
        total.merge(Summary.from_stored(json.loads(json.dumps(Summary.of(piece).stored()))))
    return total.report(tuple(QUANTILES))


@given(PIECES)
def test_merged_pieces_give_the_stats_of_the_whole(pieces):
    whole, report = np.vstack(pieces), merged(pieces)
    assert (report["count"], report["min"], report["max"]) == (len(whole), whole.min(0).tolist(), whole.max(0).tolist())
    for name, expected in {"mean": whole.mean(0), "std": whole.std(0), "sum_sq": (whole**2).sum(0)}.items():
        np.testing.assert_allclose(report[name], expected, rtol=1e-9, atol=1e-8)
    for name, share in QUANTILES.items():
        neighbours = np.abs([np.quantile(whole, share, axis=0, method=side) for side in ("lower", "higher")]).max(
            axis=0
        )
        assert (
            np.abs(report[name] - np.quantile(whole, share, axis=0)) <= neighbours * RELATIVE_ERROR * 1.001 + ZERO_BELOW
        ).all()
        assert merged(pieces[::-1])[name] == report[name]


def test_quantiles_are_of_all_rows_together_not_an_average_of_episodes():
    calm, wild = np.linspace(0, 1, 1000)[:, None], np.linspace(-100, 100, 1000)[:, None]
    np.testing.assert_allclose(merged([calm, wild])["q99"], np.quantile([calm, wild], 0.99), rtol=1e-3)


def test_bright_bytes_do_not_overflow_and_a_small_spread_is_not_lost():
    assert merged([np.full((300, 1), 255, np.uint8)] * 2)["sum_sq"] == [600 * 255**2]
    np.testing.assert_allclose(merged([np.array([[1e9]]), np.array([[1e9 + 1]])])["std"], [0.5])


def test_a_name_with_two_widths_is_set_aside_for_good():
    summaries = Summaries()
    for name, width in [("base", 3), ("arm", 7), ("base", 0), ("base", 3)]:
        summaries.add(name, Summary.of(np.ones((2, width))))
    restored = Summaries.from_stored(summaries.stored())
    assert (list(restored.report()), restored.ragged) == (["arm"], {"base"})


@pytest.mark.parametrize("centre", [-2.3, 0.0, 255.0])
@pytest.mark.parametrize("shape", ["even", "bell", "drifting", "with rare large moves"])
def test_a_joint_that_barely_moves_has_quantiles_within_two_percent_of_its_spread(centre, shape):
    random, rows = np.random.default_rng(0), 200_000
    noise = random.uniform(-1, 1, rows) if shape == "even" else random.normal(0, 0.4, rows)
    noise = np.sort(noise) if shape == "drifting" else noise
    values = centre + noise * (abs(centre) * 2e-4 or 1e-7)
    if shape == "with rare large moves":
        values[::200] += random.uniform(-1, 1, rows // 200)
    whole = np.column_stack([values, random.normal(0, 1, rows)])
    report = merged(np.split(whole, 400))
    spread = np.quantile(whole, 0.99, axis=0) - np.quantile(whole, 0.01, axis=0)
    for name, share in QUANTILES.items():
        assert (np.abs(report[name] - np.quantile(whole, share, axis=0)) <= 0.02 * spread).all(), name


def test_what_is_kept_for_quantiles_does_not_grow_with_the_rows():
    random = np.random.default_rng(0)
    sizes = [len(Summary.of(random.normal(2.3, 1e-3, (rows, 1))).stored()["sketch"]) for rows in (10**4, 10**6)]
    assert sizes[1] < 1.5 * sizes[0] < 4000
