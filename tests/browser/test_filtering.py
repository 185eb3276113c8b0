"""Filters, counts and order, against plain Python over the same rows."""

import math
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molmo_assets.browser import index
from molmo_assets.browser.overview import Histogram
from tests.support.browsing import MARKUP, browsing, made_up_rows, write_catalog

ROWS = made_up_rows()


def spelt(value):
    return "" if value is None else str(value).lower() if isinstance(value, bool) else value


def every_id(site, parameters):
    pages = range(1, site.ask("episodes", parameters)["pages"] + 1)
    return [card["episode_id"] for n in pages for card in site.ask("episodes", [*parameters, ("page", n)])["cards"]]


@settings(max_examples=20)
@given(
    st.fixed_dictionaries(
        {
            name: st.lists(st.sampled_from(sorted({spelt(row[name]) for row in ROWS})), max_size=3, unique=True)
            for name in ("object", "success", "valid", "order")
        }
    ),
    st.integers(0, 30),
)
def test_counts_are_of_the_other_clauses_and_the_sql_shown_means_the_same(made_up, chosen, least):
    def matching(but=None):
        rows = (row for row in ROWS if row["smooth"] is not None and row["smooth"] >= least / 100)
        return [r for r in rows if all(spelt(r[n]) in own for n, own in chosen.items() if own and n != but)]

    parameters = [(f"is.{name}", value) for name, values in chosen.items() for value in values]
    answer = made_up.ask("episodes", [*parameters, ("in.smooth", f"{least / 100}..")])
    assert [card["episode_id"] for card in answer["cards"]] == [row["episode_id"] for row in matching()][:48]
    assert answer["matching"] == made_up.ask("episodes", {"q": answer["where"]})["matching"] == len(matching())
    counts = {each["column"]: Counter(dict(each["values"])) for each in answer["facets"]}
    for name in (*chosen, "config"):
        assert +counts[name] == Counter(spelt(row[name]) for row in matching(but=name))


def test_each_bar_counts_what_its_range_selects(made_up):
    histograms = {each["column"]: each for each in made_up.ask("episodes")["histograms"]}
    assert (list(histograms), histograms["smooth"]["unknown"]) == (["smooth", "steps"], 12)
    for name, each in histograms.items():
        for count, low, high in list(zip(each["counts"], each["edges"], each["edges"][1:], strict=False))[::4]:
            inside = sum(row[name] is not None and low <= row[name] < high for row in ROWS)
            assert count == inside == made_up.ask("episodes", {f"in.{name}": f"{low}..{high}"})["matching"]


@given(st.lists(st.none() | st.floats(width=32), max_size=40))
def test_any_numbers_fall_into_the_bin_that_sql_would_choose(values):
    histogram = Histogram.of("x", pa.chunked_array([values], pa.float64()))
    assert (histogram is None) == (len({each for each in values if each is not None and math.isfinite(each)}) < 2)
    if histogram:
        inner = histogram.edges[1:-1]
        assert (sorted(set(histogram.edges)), len(inner) < 27) == (histogram.edges, True)
        # To DuckDB, NaN is the largest number.
        wanted = [0 if each is None else 1 + sum(not each < edge for edge in inner) for each in values]
        assert histogram.codes.tolist() == wanted


@pytest.mark.parametrize("sort", ["steps", "-smooth", "instruction"])
def test_pages_follow_any_column_with_nulls_last(made_up, sort):
    name, rows = sort.lstrip("-"), [row for row in ROWS if row["config"] == "Config0"]
    known = sorted((r for r in rows if r[name] is not None), key=lambda r: r[name], reverse=sort[0] == "-")
    wanted = [row["episode_id"] for row in known + [row for row in rows if row[name] is None]]
    assert every_id(made_up, [("is.config", "Config0"), ("sort", sort)]) == wanted


@pytest.mark.parametrize(
    ("typed", "count", "is_words"),
    [
        ("KETTLE pick", 20, True),
        ("it's 100%", 20, True),
        ("100_", 0, True),
        ("success mug", 0, True),
        ("steps", 0, True),
        ("success", 72, False),
        ("success and not valid", 18, False),
        ("object = 'mug' -- and more", 40, False),
        ("steps = (SELECT max(steps) FROM episodes)", 1, False),
        (ROWS[5]["episode_id"].upper(), 1, False),
    ],
)
def test_the_box_tells_words_from_sql(made_up, typed, count, is_words):
    answer = made_up.ask("episodes", {"q": typed, "is.split": "train"})
    assert (answer["matching"], answer["isWords"]) == (count, is_words)
    assert made_up.ask("episodes", {"q": answer["where"]})["matching"] == count


def test_objects_and_phrases_are_alternatives(made_up):
    assert made_up.ask("episodes", {"phrase": "red mug", "is.object": MARKUP})["matching"] == 60


def test_a_wrong_filter_says_why(made_up):
    for parameters, advice in [
        ({"q": "success AND smoth > 1"}, "Table episodes has: episode_id"),
        ({"q": "steps + (1)"}, "must be true or false"),
        ({"q": "object = 'mug"}, "'single quotes'"),
        ({"q": "steps > 1" + " " * 100_000 + "0"}, "longer than 100,000"),
        ({"is.objet": "mug"}, "Did you mean 'object'"),
        ({"is.success": "yes"}, "true or false"),
        ({"in.steps": "1..nan"}, "no range"),
        ({"sort": "steps; DROP VIEW episodes"}, "no column"),
        ({"page": "-1"}, "not a whole number"),
        ({"recipe": "mugs"}, "no recipe 'mugs'"),
    ]:
        assert advice in made_up.refusal("episodes", parameters)


def test_sql_reads_only_the_catalog(made_up, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("word\nhidden")
    for reader in ("read_csv", "read_text", "glob"):
        typed = f"EXISTS (SELECT * FROM {reader}('{secret}'))"
        assert "may read only the catalog" in made_up.refusal("episodes", {"q": typed})
    for typed in (f"true); COPY episodes TO '{tmp_path}/out.csv'; SELECT (true", "true) UNION SELECT (true"):
        assert made_up.refusal("episodes", {"q": typed}).startswith("The filter")
    assert (list(tmp_path.iterdir()), made_up.ask("episodes")["total"]) == ([secret], 120)


def test_a_filter_that_never_ends_is_stopped(made_up, monkeypatch):
    monkeypatch.setattr(index, "PATIENCE_S", 0.1)
    endless = "steps > (SELECT sum(hash(range)) FROM range(1000000000000))"
    assert "needs more than 0.1 s" in made_up.refusal("episodes", {"q": endless})


def test_a_catalog_may_be_absent_empty_replaced_or_damaged(tmp_path):
    with browsing(home := tmp_path / "home") as site:
        assert ("has no catalog yet" in site.ask("episodes")["empty"], home.exists()) == (True, False)
        for count in (0, 60, 7):
            write_catalog(home, ROWS[:count])
            mugs = [row["episode_id"] for row in ROWS[:count] if row["object"] == "mug"]
            assert every_id(site, [("is.object", "mug")]) == mugs
        (home / "catalog/episodes.parquet").write_bytes(b"cut")
        assert "episodes.parquet is damaged. Run" in site.ask("episodes", status=500)["error"]


def test_without_a_model_words_propose_names_as_text(made_up):
    answer = made_up.ask("proposals", {"words": "MUG"})
    assert answer["proposals"] == [["object", "mug", 40], ["phrase", "red mug", 40]]
    assert answer["note"].startswith("Words match as text.")
