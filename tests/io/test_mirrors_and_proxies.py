"""Other ways to the hub give the right bytes or say what is missing, and the token stays with the hub's host."""

import sys
from urllib.parse import urlsplit

import pytest

from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.demo.sample import FRANKA
from molmo_assets.sources.molmobot.manifest import Release
from tests.support.hubs import REPO, FaultyHandler, FaultyHub
from tests.support.socks import socks_proxy

SHARD = f"{FRANKA}/train_shards/00000.tar"
TOKEN = "hf_secret"


@pytest.fixture
def expected(sample_repo):
    return (sample_repo / SHARD).read_bytes()[1000:9000]


@pytest.fixture
def through(monkeypatch):
    for name in ("no_proxy", "http_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return lambda url: monkeypatch.setenv("ALL_PROXY", url)


def shard_of(hub):
    client = hub.client(TOKEN)
    return Release(client, client.commit("main")).shard(FRANKA, "train", 0)


def read(shard):
    return b"".join(shard.chunks(1000, 9000))


def test_a_file_list_stays_on_a_mirror_whose_links_lead_elsewhere(hub, sample_repo):
    with FaultyHub(REPO, sample_repo) as mirror:
        client, mirror.page_size, mirror.endpoint = mirror.client(TOKEN), 2, hub.endpoint
        listed = sorted(file.path for file in client.files(client.commit("main")))
    assert listed == sorted(hub.commits[hub.branches["main"]])
    assert hub.requests == []


def test_a_mirror_may_lie_under_a_path(hub, expected, monkeypatch):
    def below_a_path(handler, serve=FaultyHandler.do_GET):
        if not handler.path.startswith(("/api/hf/", "/storage/")):
            return handler.answer(404)
        handler.path = handler.path.removeprefix("/api/hf")
        serve(handler)

    monkeypatch.setattr(FaultyHandler, "do_GET", below_a_path)
    hub.page_size, client = 2, hub.client()
    client.endpoint += "/api/hf"
    assert read(Release(client, client.commit("main")).shard(FRANKA, "train", 0)) == expected


@pytest.mark.parametrize("refuses_head", [False, True])
def test_a_signed_link_on_the_hubs_own_host_is_read_without_the_token_and_renewed(
    hub, expected, monkeypatch, refuses_head
):
    def head(handler):
        handler.answer(403) if refuses_head and "/storage/" in handler.path else handler.do_GET()

    monkeypatch.setattr(FaultyHandler, "do_HEAD", head)
    hub.storage, shard = hub.endpoint, shard_of(hub)
    assert (read(shard), shard.link().is_signed) == (expected, True)
    hub.link_generation += 1
    assert (read(shard), hub.traffic["shard_resolves"]) == (expected, 2)
    assert [each.headers.get("Authorization") for each in hub.requests if each.is_for_shard_bytes][-1] is None


def test_a_mirrors_own_store_that_wants_the_token_gets_it(hub, expected, monkeypatch):
    def guarded(handler, *place, query):
        if handler.headers["Authorization"] != f"Bearer {TOKEN}":
            return handler.answer(401)
        handler.send_file(hub.commits[place[0]][place[1]], {})

    monkeypatch.setattr(FaultyHandler, "storage", guarded)
    hub.storage = hub.endpoint
    assert (read(shard := shard_of(hub)), shard.link().is_signed) == (expected, False)


def test_a_store_on_another_host_never_gets_the_token_even_if_it_asks(hub):
    hub.fail((401, {"WWW-Authenticate": "Bearer"}), times=100)
    with pytest.raises(MolmoAssetsError, match=r"link is refused \(401\)"):
        read(shard_of(hub))
    assert {each.headers.get("Authorization") for each in hub.requests if each.is_for_shard_bytes} == {None}


@pytest.mark.parametrize(("url", "login"), [("socks5://{}", None), ("SOCKS5H://me:p%40ss@{}", ("me", "p@ss"))])
def test_a_socks_proxy_carries_everything_and_the_token_reaches_the_hub_alone(hub, expected, through, url, login):
    with socks_proxy(login) as proxy:
        through(url.format(proxy.address))
        assert read(shard_of(hub)) == expected
    has_token = {port: TOKEN.encode() in sent for port, sent in proxy.sent.items()}
    assert has_token == {urlsplit(hub.endpoint).port: True, urlsplit(hub.storage).port: False}
    assert sum(sent.count(b" HTTP/1.1\r\n") for sent in proxy.sent.values()) == len(hub.requests)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("socks5h://me:hidden@{}", "through the proxy socks5h://{}. It refuses the login"),
        ("socks5://me:hidden@127.0.0.1:9", "through the proxy socks5://127.0.0.1:9. Check that it runs.*socks5h://"),
        ("http://me:hidden@127.0.0.1:9", "through the proxy http://127.0.0.1:9. Check that it runs"),
        ("socks://me:hidden@{}", "socks://{} is of no known kind. Write http:// or socks5h://"),
        ("socks5://me:hidden/@{}", "address cannot be read"),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(hub, through, url, said):
    with socks_proxy(("me", "other")) as proxy:
        through(url.format(proxy.address))
        with pytest.raises(FatalError, match=said.format(proxy.address)) as raised:
            hub.client(TOKEN).commit("main")
    assert ("hidden" in str(raised.value), hub.requests) == (False, [])


def test_a_proxy_that_lets_only_the_hub_through_names_the_other_host(hub, through):
    with socks_proxy() as proxy:
        through(f"socks5h://{proxy.address}")
        proxy.barred.add(urlsplit(hub.storage).port)
        with pytest.raises(FatalError, match=f"{urlsplit(hub.storage).netloc} cannot be reached through the proxy"):
            shard_of(hub).read_all()


def test_socks_without_its_library_names_the_extra(hub, through, monkeypatch):
    monkeypatch.setitem(sys.modules, "socks", None)
    through("socks5://127.0.0.1:9")
    with pytest.raises(FatalError, match=r"pip install 'molmo-assets\[socks\]'"):
        hub.client().commit("main")
