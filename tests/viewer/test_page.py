"""The episode page in a real browser. Frames and rows are traced by their marks."""

import base64
import io
import re
from contextlib import contextmanager

import av
import numpy as np
from PIL import Image

from tests.support.browser import open_tab
from tests.support.editing import edit, get_row, set_row
from tests.support.pages import change_row, copy_of, id_of, show
from tests.support.truth import SHOULDER, STORED, WRIST, decode, metres, read_joint_mark, read_mark

DEPTH = f"{WRIST} depth"
# In one call, so that it is all of one moment, even while the page plays.
SNAPSHOT = """() => ({
    step: Number(document.querySelector("#step").textContent),
    scrubber: Number(document.querySelector("#scrubber").value),
    state: document.querySelector("#state [data-dimension=arm_0] b")?.title,
    action: document.querySelector("#action [data-dimension=arm_0] b")?.title,
    pictures: Object.fromEntries([...document.querySelectorAll("figure")].map((figure) => [
        figure.dataset.stream,
        figure.querySelector(".lost") ? null : figure.querySelector("canvas").toDataURL(),
    ])),
})"""


@contextmanager
def opened(browser, project, episode, folder):
    show(project, episode, folder)
    url = (folder / "page.html").as_uri()
    with open_tab(browser, url) as tab:
        tab.page.locator("#step:not(:empty)").wait_for()
        yield tab.page
        assert tab.errors == []
        assert [each for each in tab.requests if not each.startswith("blob:")] == [url]


def picture_of(content):
    return np.array(Image.open(io.BytesIO(content)).convert("RGB"))


def snapshot(page):
    seen = page.evaluate(SNAPSHOT)
    pictures = {name: url and picture_of(base64.b64decode(url.split(",")[1])) for name, url in seen["pictures"].items()}
    return seen | {"pictures": pictures}


def at(page, step):
    page.locator("#step", has_text=re.compile(f"^{step}$")).wait_for()
    return snapshot(page)


def scrub(page, step):
    page.fill("#scrubber", str(step))
    return at(page, step)


def marks(seen):
    """Depth's marks are far for 1, and far is the darker colour."""
    return {
        name: None if picture is None else read_mark(255 - picture if name == DEPTH else picture)
        for name, picture in seen["pictures"].items()
    }


def assert_in_step(seen, serial, raw):
    step, stored = seen["step"], STORED[serial]
    assert list(marks(seen).values()) == [(serial, camera, step) for camera in (0, 1, 2, 3, 4, 4)]
    assert read_joint_mark(seen["state"]) == (serial, step)
    actions = stored.actions(raw)
    if step < len(actions):
        assert read_joint_mark(seen["action"]) == read_joint_mark(actions[step, 0])
    else:
        assert seen["action"] == ""


def test_every_camera_the_state_and_the_action_are_of_the_step_shown(browser, finished, tmp_path):
    raw = finished.home / "raw"
    with opened(browser, finished, 1, tmp_path) as page:
        for step in (0, 77, 1, 39, 40, 41, 123, 122, 121, 80, 79):
            assert_in_step(scrub(page, step), 1, raw)
        for key in ("Shift+ArrowLeft", "ArrowRight", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        assert_in_step(at(page, 72), 1, raw)

        page.get_by_role("button", name="Play").click()
        previous = 72
        for _ in range(6):
            page.locator("#step", has_not_text=re.compile(f"^{previous}$")).wait_for()
            assert_in_step(seen := snapshot(page), 1, raw)
            assert seen["scrubber"] == seen["step"]
            previous = seen["step"]
        page.keyboard.press("Space")
        assert_in_step(at(page, page.input_value("#scrubber")), 1, raw)

        area = page.locator("#action .area").first
        area.click(position={"x": area.bounding_box()["width"] * 30 / 123, "y": 20})
        assert_in_step(at(page, 30), 1, raw)
        box, cursor = area.bounding_box(), area.locator(".cursor").bounding_box()
        assert round((cursor["x"] - box["x"]) / box["width"] * 123) == 30
        names = page.locator("#action .key span").all_inner_texts()
        assert names == finished.document()["groups"][0]["action_names"]


def test_depth_colours_read_as_the_stored_metres_on_the_scale(browser, finished, tmp_path):
    with opened(browser, finished, f"{id_of(finished, 5)}-0000.rgb.(20,0).99.jpg", tmp_path) as page:
        shown = at(page, 20)["pictures"][DEPTH].astype(int)
        assert page.locator("mark").inner_text() == f"{id_of(finished, 5)}-0000"
        ramp = picture_of(page.locator(".scale i").screenshot())[3, 1:-1].astype(int)
        ticks = [float(text) for text in page.locator(".scale span").all_inner_texts()]
    stored = metres(decode(STORED[5].video(finished.home / "raw", f"{WRIST}_depth"))[20])
    read = np.linspace(ticks[0], ticks[-1], len(ramp))[np.abs(shown[:, :, None] - ramp).sum(-1).argmin(-1)]
    assert np.ptp(stored[stored > 0]) > 0.4
    assert np.quantile(np.abs(read - stored)[stored > 0], 0.75) < 0.01
    assert np.median(shown[stored == 0]) < 10


def test_a_short_video_ends_in_no_picture_and_not_in_a_stale_one(browser, finished, tmp_path):
    with opened(browser, finished, 4, tmp_path) as page:
        assert page.inner_text("#verdict") == "invalid"
        assert "frame_count" in page.inner_text("#reason")
        assert "51 frames for 52 steps" in page.inner_text("#warnings")
        assert marks(scrub(page, 50))[SHOULDER] == (4, 0, 50)
        last = marks(scrub(page, 51))
        assert (last[SHOULDER], last[WRIST]) == (None, (4, 4, 51))


def test_a_cut_row_is_a_gap_and_the_other_rows_keep_their_places(browser, finished, tmp_path):
    with opened(browser, finished, 7, tmp_path) as page:
        assert "row 26" in page.inner_text("#warnings")
        assert scrub(page, 26)["state"] == ""
        assert page.locator("#state path").first.get_attribute("d").count("M") == 2
        assert_in_step(scrub(page, 27), 7, finished.home / "raw")


def test_videos_play_without_their_h5_file_and_a_lost_frame_moves_no_other(browser, finished, tmp_path):
    project = copy_of(finished, tmp_path)
    raw = project.home / "raw"
    STORED[5].h5(raw).write_bytes(b"not HDF5")
    STORED[5].video(raw, WRIST).write_bytes(b"not a video")
    video = STORED[5].video(raw, SHOULDER)
    with av.open(video) as container:
        packets = [(each.pts, each.pos, each.size) for each in container.demux() if each.size]
    # The last of a run of B-frames, on which no other frame is built.
    time, start, size = next(
        b
        for a, b, c in zip(packets, packets[1:], packets[2:], strict=False)
        if a < b < c and b < max(packets[: packets.index(b)])
    )
    content = bytearray(video.read_bytes())
    content[start : start + size] = b"\xff" * size
    video.write_bytes(content)
    lost = sorted(packets).index((time, start, size))

    with opened(browser, project, 5, tmp_path) as page:
        assert page.locator("#plots *").count() == 0
        assert f"no picture for 1 of its frames, from frame {lost}." in page.inner_text("#warnings")
        assert marks(scrub(page, lost))[SHOULDER] is None
        after = marks(scrub(page, 57))
        assert (after[SHOULDER], after[WRIST], after[DEPTH]) == ((5, 0, 57), None, (5, 4, 57))


def test_text_from_the_data_stays_text(browser, finished, tmp_path):
    text = '</script><!--<img src="x" onerror="document.title=1"><a href="y">&amp;</a></title>'
    project = copy_of(finished, tmp_path)
    change_row(project, 2, instruction=text, detail=text, reason=text, object=text, package=text)
    for video in (project.home / "raw").rglob("*.mp4"):
        video.unlink()
    path = "obs/agent/qpos"
    change = {text: [float("nan"), 2], "\ud800": [1]}
    edit(STORED[2], project.home / "raw", lambda group: set_row(group, path, 3, get_row(group, path, 3) | change))
    with opened(browser, project, 2, tmp_path) as page:
        assert read_joint_mark(scrub(page, 3)["state"]) == (2, 3)
        assert page.inner_text("h1") == text
        assert f"{text}_1" in page.locator("#state .key span").all_text_contents()
        assert page.locator("img, a").count() == 0
        assert page.locator("script").count() == 2


def test_the_plots_still_work_in_a_browser_that_cannot_play_the_video(browser, finished, tmp_path):
    show(finished, 2, tmp_path)
    path = tmp_path / "page.html"
    path.write_text(re.sub(r'"webm":"[^"]+"', '"webm":"AAAA"', path.read_text()))
    with open_tab(browser, path.as_uri()) as tab:
        tab.page.get_by_text("cannot play VP9").wait_for()
        seen = scrub(tab.page, 9)
    assert read_joint_mark(seen["state"]) == (2, 9)
    assert set(seen["pictures"].values()) == {None}
