"""The browser's routes. Each answers in JSON or with a picture, and the page puts the data's text in as text."""

import logging
import re
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from itertools import chain
from typing import Any, TypeVar

import anyio
import orjson
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from molmo_assets.browser import exports, recipes
from molmo_assets.browser.episodes import Browsed, Connect, previewed_episodes
from molmo_assets.browser.filters import all_of
from molmo_assets.browser.guard import Guard
from molmo_assets.browser.scopes import NoCatalog, Scope, Scopes
from molmo_assets.browser.search import Search
from molmo_assets.core.errors import MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.io.home import Home
from molmo_assets.viewer.episode_report import EpisodeReport, report_of
from molmo_assets.viewer.finding import EpisodeQuery
from molmo_assets.viewer.mosaic import RATE
from molmo_assets.viewer.page import page_html
from molmo_assets.viewer.samples import DataSet, report_on_sample

PAGE_SIZE = 48
_T = TypeVar("_T")
_STATIC = {each.name: each for each in files("molmo_assets.browser").joinpath("static").iterdir()}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_DECODERS = 2
"""How many pictures and films are made at once, so that they leave the filter some room."""
_MOST_BODY_BYTES = 8 << 20


class Routes:
    def __init__(self, home: Home, connect: Connect) -> None:
        self.home, self.connect, self.scopes, self.search = home, connect, Scopes(home), Search()

    def warm_up(self) -> None:
        """While the user is still opening the page. Whoever asks for the catalog is told what is wrong with it."""
        with suppress(Exception):  # Among them that Python is ending, after an early Ctrl-C.
            self.scopes.scope()

    def static(self, request: Request) -> Response:
        if (file := _STATIC.get(request.path_params.get("name", "index.html"))) is None:
            return Response(status_code=404)
        kind = file.name.rpartition(".")[2]
        # A browser asks for the icon at each change of address.
        kept = {"Cache-Control": "max-age=86400"} if kind == "svg" else {}
        return Response(file.read_bytes(), media_type=_MEDIA_TYPES[kind], headers=kept)

    def about(self, _: Request) -> object:
        return {"home": str(self.home.root), "recipes": [job.recipe.name for job in self.scopes.jobs()]}

    def episodes(self, request: Request) -> object:
        parameters, sort = request.query_params.multi_items(), request.query_params.get("sort", "")

        def answer(scope: Scope) -> object:
            index, clauses = scope.index, scope.index.clauses(parameters)
            overview = index.overview(clauses, parameters)
            pages = max(1, -(-overview["matching"] // PAGE_SIZE))
            page = min(max(1, _number(request, "page") or 1), pages)
            cards = index.cards(index.mask(clauses), sort, (page - 1) * PAGE_SIZE, PAGE_SIZE)
            previewed = previewed_episodes(self.home)
            cards = [card | {"hasFiles": card["downloaded"] or card["episode_id"] in previewed} for card in cards]
            facts = {"where": all_of(clauses), "isWords": any(each.is_words for each in clauses), "filmRate": RATE}
            paging = {"page": page, "pages": pages, "first": (page - 1) * PAGE_SIZE}
            return overview | facts | paging | {"columns": index.schema.names, "cards": cards}

        try:
            return self._ask(request, answer)
        except NoCatalog as why:
            return {"empty": str(why)}

    def proposals(self, request: Request) -> object:
        names = self._ask(request, lambda scope: scope.index.names)
        return self.search.propose(request.query_params.get("words", ""), names)

    def episode(self, request: Request) -> object:
        browsed = self._browsed(request)
        return {"row": browsed.held.row, "bytesToFetch": browsed.bytes_to_fetch}

    def fetch(self, request: Request) -> object:
        self._browsed(request).fetch(self.connect, self._ask(request, lambda scope: scope.index))
        return {}

    def picture(self, request: Request) -> Response:
        return _media(self._browsed(request).picture(), "image/jpeg")

    def film(self, request: Request) -> Response:
        return _media(self._browsed(request).film(), "video/webm")

    def episode_page(self, request: Request) -> Response:
        found = self._browsed(request).found
        return _framed(report_of(self.home, EpisodeQuery(found.row["episode_id"], None, 0), found))

    def exports(self, _: Request) -> object:
        return list(exports.export_splits(self.home))

    def export(self, request: Request) -> object:
        contents = exports.contents_of(split := exports.split_named(self.home, request.query_params.get("export", "")))
        return contents | {"origin": exports.origin_filter(split, contents["source"], self.scopes.jobs())}

    def sample(self, request: Request) -> object:
        data_set = self._data_set(request)
        episode = data_set.sample(_number(request, "index") or 0).episode["episode_id"]
        origin = exports.origin_filter(data_set.split, data_set.document["source"], self.scopes.jobs())
        return {"count": len(data_set), "noun": data_set.noun, "episode": episode, "origin": origin}

    def sample_page(self, request: Request) -> Response:
        data_set, index = self._data_set(request), _number(request, "index") or 0
        return _framed(report_on_sample(self.home, data_set, index, data_set.split.parts[-3]))

    def recipe(self, request: Request) -> object:
        draft = self._draft(request)
        return {"name": draft.keys["name"], "text": draft.text, "notes": draft.notes}

    def plan(self, request: Request) -> object:
        return self._draft(request).cost()

    def save_list(self, request: Request) -> object:
        """The body has a line for each tick: `+` or `-`, and the episode's id."""
        ticks = [re.fullmatch(rb"([+-])([0-9a-f]{16})", line) for line in request.state.body.split()]
        if not all(ticks):
            raise UsageError("A tick names no episode. Clear the ticks, and try again.")
        added, left_out = ([each[2].decode() for each in ticks if each and each[1] == sign] for sign in (b"+", b"-"))
        path = recipes.list_path(self.home, request.query_params.get("name", ""))

        def matching(scope: Scope) -> list[str]:
            return scope.index.ids(scope.index.mask(scope.index.clauses(request.query_params.multi_items())))

        ids = chain(added, self._ask(request, matching) if "matching" in request.query_params else ())
        return {"path": str(path), "episodes": recipes.save_list(path, ids, set(left_out))}

    def _ask(self, request: Request, question: Callable[[Scope], _T]) -> _T:
        return self.scopes.ask(request.query_params.get("recipe", ""), request.query_params.get("shard", ""), question)

    def _browsed(self, request: Request) -> Browsed:
        episode_id, row = request.query_params.get("episode", ""), _number(request, "row")
        sources = request.query_params.getlist("is.source")
        return self._ask(request, lambda scope: Browsed.find(self.home, scope, episode_id, row, sources))

    def _data_set(self, request: Request) -> DataSet:
        split = exports.split_named(self.home, request.query_params.get("export", ""))
        groups = [each["folder"] for each in exports.contents_of(split)["groups"]]
        if (group := request.query_params.get("group", ".")) not in groups:
            raise UsageError(f"{split} has no group '{group}'. Choose one from the export's page.")
        return DataSet.open(split / group)

    def _draft(self, request: Request) -> recipes.Draft:
        given = request.query_params
        listed = recipes.list_path(self.home, given["list"]) if "list" in given else None
        quota = _number(request, "episodes")
        return self._ask(request, lambda scope: recipes.draft_of(self.home, scope, given.multi_items(), quota, listed))


def make_app(home: Home, connect: Connect) -> Starlette:
    own = Routes(home, connect)
    threading.Thread(target=own.warm_up).start()
    decoders = lru_cache(lambda: anyio.CapacityLimiter(_DECODERS))  # It must be made inside the event loop.

    def route(path: str, answer: Callable[[Request], Any], method: str = "GET", *, decodes: bool = False) -> Route:
        return Route(path, _endpoint(answer, decoders if decodes else lambda: None), methods=[method])

    asked = (own.about, own.episodes, own.proposals, own.episode, own.exports, own.export, own.sample, own.recipe)
    routes = [
        route("/", own.static),
        route("/static/{name}", own.static),
        *(route(f"/api/{answer.__name__}", answer) for answer in (*asked, own.plan)),
        route("/api/fetch", own.fetch, "POST"),
        route("/api/list", own.save_list, "POST"),
        route("/picture", own.picture, decodes=True),
        route("/film", own.film),
        route("/episode", own.episode_page),
        route("/sample", own.sample_page),
    ]
    return Starlette(routes=routes, middleware=[Middleware(Guard)])


def _endpoint(
    answer: Callable[[Request], Any], limiter: Callable[[], anyio.CapacityLimiter | None]
) -> Callable[[Request], Awaitable[Response]]:
    def respond(request: Request) -> Response:
        try:
            with explaining_os_errors("molmo-assets"):
                result = answer(request)
        except MolmoAssetsError as error:
            return _json({"error": str(error)}, 400 if isinstance(error, UsageError) else 500)
        except Exception as error:
            logging.getLogger(__name__).exception("The data browser failed on %s", request.url.path)
            return _json({"error": f"molmo-assets failed ({type(error).__name__}: {error}). Please report it."}, 500)
        return result if isinstance(result, Response) else _json(result)

    async def endpoint(request: Request) -> Response:
        if int(request.headers.get("content-length", 0)) > _MOST_BODY_BYTES:
            return _json({"error": "There are too many ticks. Narrow the filter instead."}, 413)
        request.state.body = await request.body()
        return await anyio.to_thread.run_sync(respond, request, abandon_on_cancel=True, limiter=limiter())

    return endpoint


def _number(request: Request, name: str) -> int | None:
    if (text := request.query_params.get(name, "")) and not re.fullmatch(r"[0-9]{1,15}", text):
        raise UsageError(f"{name}: '{text[:80]}' is not a whole number. Correct it.")
    return int(text) if text else None


def _json(value: object, status: int = 200) -> Response:
    return Response(orjson.dumps(value, str), status, media_type="application/json")


def _media(content: bytes | None, kind: str) -> Response:
    if content is None:
        return Response(status_code=204)
    return Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=300"})


def _framed(report: EpisodeReport) -> Response:
    """The page brings its own policy."""
    return HTMLResponse(page_html(report), headers={"Content-Security-Policy": "frame-ancestors 'self'"})
