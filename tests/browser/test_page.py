"""The data browser in Chromium, as a user drives it."""

import io
import re
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import chromium, open_tab
from tests.support.browsing import MARKUP, browsing, made_up_rows
from tests.support.commands import start_cli
from tests.support.pages import id_of
from tests.support.truth import read_joint_mark, read_mark
from tests.support.workers import eventually

ROWS = made_up_rows()
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@contextmanager
def opened(browser, url, address="/", errors=0, **options):
    with open_tab(browser, url + address, **options) as tab:
        tab.page.set_default_timeout(60_000)
        yield tab.page
        assert len(set(tab.errors)) == errors, tab.errors
        assert [each for each in tab.requests if not each.removeprefix("blob:").startswith(url)] == []


def shows(page, rows):
    expect(page.locator("#episodes[aria-busy=false] #count")).to_have_text(re.compile(rf"^{len(rows)} episode"))
    cards = page.locator(".card").evaluate_all("all => all.map(each => each.dataset.episode)")
    assert cards == [row["episode_id"] for row in rows][:48]


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def mark_on(locator):
    return read_mark(np.array(Image.open(io.BytesIO(locator.screenshot())).convert("RGB")))


def test_clicks_and_the_box_narrow_it_and_the_address_holds_the_filter(browser, made_up):
    with opened(browser, made_up.url) as page:
        shows(page, ROWS)
        page.locator("[data-column=object]").get_by_role("button", name="mug 40").click()
        shows(page, mugs := [row for row in ROWS if row["object"] == "mug"])
        page.get_by_title("30 to under 35:").hover()
        page.mouse.down()
        page.get_by_title("75 to under 80:").hover()
        page.mouse.up()
        shows(page, middling := [row for row in mugs if 30 <= row["steps"] < 80])
        search(page, "success AND smooth < 0.3")
        shows(
            page,
            few := [row for row in middling if row["success"] and row["smooth"] is not None and row["smooth"] < 0.3],
        )
        page.get_by_label("Sort by").select_option("steps")
        page.get_by_label("Ascending").click()
        page.get_by_label("Descending").wait_for()
        page.reload()
        shows(page, sorted(few, key=lambda row: -row["steps"]))
        for _ in range(3):
            page.go_back()
        shows(page, middling)
        expect(page.get_by_role("searchbox")).to_have_value("")
        page.locator(".chip", has_text="steps").click()
        shows(page, mugs)


def test_words_propose_names_and_the_chosen_one_replaces_them(browser, made_up):
    with opened(browser, made_up.url) as page:
        search(page, "cup")
        page.get_by_text("No episode matches").wait_for()
        page.locator("#proposals").get_by_role("button", name="“cup” 40").click()
        shows(page, [row for row in ROWS if row["object"] == "mug"])
        assert ("phrase=cup" in page.url, "q=" in page.url) == (True, False)


def test_text_stays_text_and_next_crosses_pages_on_a_narrow_screen(browser, made_up):
    with opened(browser, made_up.url, width=380, height=800, color_scheme="dark") as page:
        page.get_by_role("button", name="Filter").click()
        page.locator("[data-column=object]").get_by_text(MARKUP).click()
        shows(page, [row for row in ROWS if row["object"] == MARKUP])
        expect(page.locator(".card h3").first).to_have_text(f"Pick up the {MARKUP}")
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        page.locator(".card a").first.click()
        expect(page.frame_locator("iframe").locator("h1")).to_have_text(f"Pick up the {MARKUP}")
        assert [frame.evaluate("[window.hacked, document.querySelector('[onerror]')]") for frame in page.frames] == [
            [None, None]
        ] * 2
        page.keyboard.press("Escape")
        page.locator(".chip").click()
        shows(page, ROWS)
        page.locator(".card a").last.click()
        for button, place in (("Next", 49), ("Previous", 48)):
            page.get_by_role("dialog").get_by_role("button", name=button).click()
            page.get_by_text(f"{place} of 120").wait_for()
            expect(page.locator(".numbers")).to_contain_text(ROWS[place - 1]["episode_id"])
        page.go_back()
        expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_card_plays_opens_and_fetches_its_own_episode(browser, site, own, hub):
    with opened(browser, site.url) as page:
        card = page.locator(f"[data-episode='{id_of(own, 2)}']")
        assert mark_on(card.locator("img")) == (2, 0, 0)
        card.hover()
        card.locator(".tick").evaluate("tick => tick.hidden = true")  # It lies over the mark.
        eventually(lambda: (mark := mark_on(card.locator("video")))[0] == 2 and mark[2] > 0, 60)
        card.locator("a").click()
        episode = page.frame_locator("iframe")
        episode.locator("#step:not(:empty)").wait_for()
        assert mark_on(episode.locator("canvas").first)[0] == 2
        page.keyboard.press("n")
        expect(episode.locator(".facts code")).to_have_text(id_of(own, 3))

        page.goto(f"{site.url}/?episode={id_of(own, 6)}")
        expect(page.locator(".numbers")).to_contain_text("seconds3.3")
        page.get_by_role("button", name=re.compile(r"Fetch its package \(\d+\.\d [kM]B\)")).click()
        episode.locator("#step:not(:empty)").wait_for()
        assert mark_on(episode.locator("canvas").first)[0] == 6
        page.get_by_role("button", name="Close").click()
        assert mark_on(page.locator(f"[data-episode='{id_of(own, 6)}'] img"))[0] == 6


def test_the_filter_becomes_a_recipe_and_ticks_a_list(browser, site, own):
    with opened(browser, site.url, "/?is.object=tomato", permissions=["clipboard-read", "clipboard-write"]) as page:
        page.get_by_role("button", name="Copy as recipe").click()
        expect(page.locator("#cost")).to_contain_text(re.compile(r"^2episodes.*1 package to fetch"))
        page.get_by_role("button", name="Copy", exact=True).click()
        assert yaml.safe_load(page.evaluate("navigator.clipboard.readText()"))["select"] == {
            "where": "object = 'tomato'"
        }
        page.keyboard.press("Escape")
        page.locator(f"[data-episode='{id_of(own, 2)}']").get_by_label("Tick out").click()
        page.goto(f"{site.url}/?is.object=apple")
        page.get_by_label("Tick in").click()
        page.go_back()
        expect(page.locator("#ticks")).to_contain_text("1 in, 1 out")
        page.get_by_role("button", name="Save as list").click()
        page.get_by_label("that match the filter").check()
        page.get_by_role("button", name="Save", exact=True).click()
        listed = own.home / "lists/chosen.txt"
        assert yaml.safe_load(page.locator("#recipe").inner_text())["select"] == {"from": str(listed)}
        assert listed.read_text().split() == [id_of(own, 3), id_of(own, 6)]
        expect(page.locator("#cost")).to_contain_text("2episodes")


def test_an_export_shows_its_samples_after_transforms(browser, site, own):
    with opened(browser, site.url, "/?export=mugs/lerobot") as page:
        expect(page.locator("#exports .figures")).to_contain_text("3episodes2succeeded")
        page.get_by_role("link", name="See samples").click()
        page.get_by_role("button", name="Next").click()
        sample = page.frame_locator("iframe")
        expect(sample.locator("#sample")).to_contain_text("Episode 1 of lerobot/train")
        sample.locator("#step:not(:empty)").wait_for()
        state = float(sample.locator("#state [data-dimension=arm_0] b").get_attribute("title"))
        assert (mark_on(sample.locator("canvas")), read_joint_mark(state)) == ((2, 0, 5), (2, 5))
        expect(sample.locator("#origin")).to_contain_text(re.compile(r"commit\w{40}shard.*00000\.tarbytes\d+-\d+"))
        page.get_by_role("link", name="Source episode").click()
        expect(sample.locator(".facts")).to_contain_text(f"{id_of(own, 2)}franka")


def test_a_wrong_filter_and_a_damaged_export_are_explained(browser, own):
    (own.export("lerobot") / "export.json").write_text("{")
    with browsing(own.home) as site, opened(browser, site.url, "/?q=stepz>1", errors=2) as page:
        expect(page.get_by_role("alert")).to_contain_text("Table episodes has: episode_id")
        page.locator(".chip").click()
        expect(page.locator("#count")).to_have_text("7 episodes")
        page.get_by_role("link", name="Exports").click()
        expect(page.get_by_role("alert")).to_contain_text("export.json")


def test_the_command_serves_an_empty_home_until_it_is_interrupted(browser, tmp_path):
    with start_cli("browse", "--home", tmp_path / "none") as process:
        try:
            with opened(browser, re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0], errors=1) as page:
                page.get_by_text("Nothing to browse yet").wait_for()
                process.send_signal(signal.SIGINT)
                assert (process.wait(60), process.stderr.read()) == (0, "")
                search(page, "mug")
                expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
        finally:
            process.kill()
    assert list(tmp_path.iterdir()) == []
