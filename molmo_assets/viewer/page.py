"""The episode page: one HTML file that needs no network. It is built as a tree, so text cannot become markup."""

import base64
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from rich.filesize import decimal

from molmo_assets.io.documents import FORMAT_VERSION
from molmo_assets.video.depth import FARTHEST_M, NEAREST_M
from molmo_assets.viewer.episode_report import EpisodeReport
from molmo_assets.viewer.lineage import Exported, Lineage
from molmo_assets.viewer.mosaic import CODE_BITS, CODE_CELL, RATE, Tile
from molmo_assets.viewer.streams import DEPTH_RAMP

_RESOURCES = ("page.css", "plots.js", "player.js")
_USUAL_FPS = 15
_FILES_UNFOLDED = 6
_SCALE_TICKS = 6


def page_html(report: EpisodeReport) -> bytes:
    style, *scripts = (files("molmo_assets.viewer").joinpath(name).read_text("utf-8") for name in _RESOURCES)
    script = "\n".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; media-src blob:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=policy),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", name="format_version", content=str(FORMAT_VERSION)),
        _tag("title", f"Episode {report.row['episode_id']}"),
        _tag("style", style),
    )
    body = _tag("body", _header(report))
    if has_player := bool(report.mosaic.steps and (report.mosaic.webm or report.states or report.actions)):
        body.append(_player(report))
    if report.sample:
        fields = (_tag("li", _tag("code", name), _tag("span", about)) for name, about in report.sample.fields.items())
        body.append(_tag("section", _tag("h2", "What the trainer reads"), _tag("ul", *fields), id="fields"))
    body.append(_lineage(report.lineage, report.wanted.sample))
    if has_player:
        body.extend([_tag("script", _data(report), type="application/json", id="data"), _tag("script", script)])
    page = tostring(_tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{page}\n".encode(errors="backslashreplace")


def _tag(name: str, /, *content: Element | str | None, **attributes: str) -> Element:
    """Text comes before the children. `class_` is `class`, and `aria_label` is `aria-label`."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()})
    element.text = "".join(each for each in content if isinstance(each, str))
    element.extend(each for each in content if isinstance(each, Element))
    return element


def _header(report: EpisodeReport) -> Element:
    row = report.row
    facts = [
        row["robot"],
        row["task_type"],
        " → ".join(filter(None, [row["object"], row["receptacle"]])),
        row["steps"] and f"{row['steps']} steps",
        row["fps"] and f"{row['fps']:.4g} fps",
        {True: "task succeeded", False: "task failed", None: None}[row["success"]],
    ]
    header = _tag(
        "header",
        _tag(
            "div",
            _tag("span", report.verdict, id="verdict", class_=report.verdict.replace(" ", "-")),
            _tag("h1", row["instruction"] or "No instruction"),
            class_="title",
        ),
        _tag("p", _tag("code", row["episode_id"]), *(_tag("span", fact) for fact in facts if fact), class_="facts"),
    )
    if report.sample:
        about = "Read from the export's own files, after transforms."
        header.append(_tag("p", _tag("b", report.sample.title), _tag("span", about), id="sample"))
    if row["reason"]:
        header.append(_tag("p", _tag("code", row["reason"]), _tag("span", row["detail"]), id="reason"))
    if report.warnings:
        header.append(_tag("ul", *(_tag("li", warning) for warning in report.warnings), id="warnings"))
    return header


def _player(report: EpisodeReport) -> Element:
    speeds = (_tag("option", f"{speed}x", value=str(speed)) for speed in (0.25, 0.5, 1, 2))
    controls = _tag(
        "div",
        _tag("button", "Play", id="play", title="Space"),
        _tag("button", "←", id="back", aria_label="One step back"),
        _tag("button", "→", id="forward", aria_label="One step forward"),
        _tag("input", type="range", id="scrubber", max=str(report.mosaic.steps - 1), value="0", aria_label="Step"),
        _tag("output", "step ", _tag("b", id="step"), _tag("span", id="time")),
        _tag("select", *speeds, id="speed", aria_label="Speed"),
        id="controls",
    )
    cameras = _tag("div", *map(_figure, report.mosaic.tiles), id="cameras")
    return _tag("main", controls, _tag("div", cameras, _tag("div", id="plots"), id="panes"))


def _figure(tile: Tile) -> Element:
    width, height = tile.box[2:] if tile.box else (16, 9)
    picture = _tag("div", _tag("canvas", width=str(width), height=str(height)), _tag("p"), class_="picture")
    name = f"{tile.camera} depth" if tile.is_depth else tile.camera
    scale = _depth_scale() if tile.is_depth and tile.box else None
    return _tag("figure", picture, _tag("figcaption", name), scale, data_stream=name)


def _depth_scale() -> Element:
    ramp = f"background: linear-gradient(to right, {', '.join(f'rgb{colour}' for colour in DEPTH_RAMP)})"
    metres = (NEAREST_M + (FARTHEST_M - NEAREST_M) * tick / (_SCALE_TICKS - 1) for tick in range(_SCALE_TICKS))
    scale = _tag("div", _tag("i", style=ramp), *(_tag("span", f"{each:.2f}") for each in metres), class_="scale")
    return _tag("div", "metres", scale, _tag("span", "no reading", class_="no-reading"), class_="depth")


def _lineage(lineage: Lineage, sample: str | None) -> Element:
    place = None
    if lineage.offset is not None and lineage.size is not None:
        place = f"{lineage.offset}-{lineage.offset + lineage.size - 1} ({decimal(lineage.size)})"
    links = {
        "repo" if lineage.package else "folder": lineage.source,
        "commit": lineage.commit,
        "shard": lineage.shard,
        "bytes": place,
        "package": lineage.package,
        "h5 file" if (lineage.h5 or "").endswith(".h5") else "path": lineage.h5,
        "trajectory": lineage.h5 and f"traj_{lineage.traj}",
    }
    chain = (_tag("li", _tag("span", name), _tag("code", value)) for name, value in links.items() if value)
    exports = [_tag("article", *_export(each, lineage.commit, sample)) for each in lineage.exports]
    return _tag(
        "footer",
        _tag("section", _tag("h2", "Where it came from"), _tag("ol", *chain), id="origin"),
        _tag("section", _tag("h2", "Where it went"), *(exports or [_tag("p", "No export holds it.")]), id="exports"),
    )


def _export(export: Exported, commit: str | None, sample: str | None) -> Iterator[Element]:
    yield _tag("h3", f"{export.recipe} / {export.export}", _tag("code", str(export.folder)))
    if export.commit != commit:
        yield _tag("p", f"Published at commit {export.commit}.")
    if export.left_out:
        yield _tag("p", f"Left out. {export.left_out}")
    if export.episode_index is not None:
        yield _tag("p", f"episode_index {export.episode_index}")
    for noun, names in (("sample", export.keys), ("file", export.files)):
        if names:
            items = (_tag("li", _tag("mark" if name == sample else "code", name)) for name in names)
            summary = _tag("summary", f"{len(names):,} {noun}{'s' * (len(names) > 1)}")
            is_open = sample in names or (noun == "file" and len(names) <= _FILES_UNFOLDED)
            yield _tag("details", summary, _tag("ul", *items), **({"open": ""} if is_open else {}))


def _data(report: EpisodeReport) -> str:
    mosaic = report.mosaic
    data = {
        "steps": mosaic.steps,
        "fps": report.row["fps"],
        "speed": (report.row["fps"] or _USUAL_FPS) / RATE,
        "start": report.wanted.step,
        "isSample": report.sample is not None,
        "film": {"rate": RATE, "bits": CODE_BITS, "cell": CODE_CELL, "webm": base64.b64encode(mosaic.webm).decode()},
        "tiles": [asdict(tile) for tile in mosaic.tiles],
        "states": [vars(each) for each in report.states],
        "actions": [vars(each) for each in report.actions],
    }
    # Nothing is escaped inside a script element, so no text may hold the `<` that could end it.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
