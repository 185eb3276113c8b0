"""Search by meaning, with the real model. `make test-search` fetches it."""

import os

import pytest

from tests.support.browsing import browsing, made_up_rows, write_catalog

THINGS = ["mug", "cup", "bottle", "apple", "tomato", "hammer", "screwdriver", "pillow", "laptop", "candle", "book"]
PHRASES = {"cup": ["wine glass"], "hammer": ["claw hammer"], "laptop": ["silver notebook computer"]}

pytestmark = pytest.mark.skipif("TEST_SEARCH_MODEL" not in os.environ, reason="make test-search runs it")


def test_a_description_proposes_the_catalogs_own_names(tmp_path, monkeypatch):
    monkeypatch.setenv("MOLMO_ASSETS_SEARCH_MODEL", os.environ["TEST_SEARCH_MODEL"])
    named = [{"object": thing, "object_phrases": PHRASES.get(thing, [])} for thing in THINGS]
    with browsing(
        write_catalog(tmp_path, [row | own for row, own in zip(made_up_rows(), named, strict=False)])
    ) as site:

        def proposed(words):
            answer = site.ask("proposals", {"words": words})
            assert answer["note"] is None
            return [name for _, name, _ in answer["proposals"]]

        assert set(proposed("something to drink from")) == {"mug", "cup", "bottle", "wine glass"}
        assert set(proposed("fruit")[:2]) == {"apple", "tomato"}
        assert "silver notebook computer" in proposed("a portable PC")
        assert proposed("ham")[0] == "hammer"
        assert proposed("long " * 2000 + "hammer") == proposed("long " * 100)
