"""Why a request did not get through the proxy that the environment names."""

from collections.abc import Mapping
from importlib.util import find_spec
from urllib.parse import urlsplit

from requests.utils import select_proxy

from molmo_assets.core.errors import FatalError

_SOCKS = ("socks4", "socks4a", "socks5", "socks5h")
_VARIABLES = "HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"


def proxy_for(url: str, proxies: Mapping[str, str], socks_library: str = "socks") -> str | None:
    """Its scheme and host, without any password. Raises for one that cannot be used."""
    if not (given := select_proxy(url, proxies)):
        return None
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        if not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise FatalError(
            f"The proxy's address cannot be read. Write scheme://host:port in {_VARIABLES}, with %XX for signs "
            "in a password."
        ) from None
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    if parts.scheme not in ("http", "https", *_SOCKS):
        raise FatalError(f"The proxy {shown} is of no known kind. Write http:// or socks5h:// in {_VARIABLES}.")
    if parts.scheme in _SOCKS and not find_spec(socks_library):
        raise FatalError(f"The proxy {shown} needs SOCKS support. Run: pip install 'molmo-assets[socks]'")
    return shown


def advice_on(proxy: str, error: Exception) -> str:
    if "authentication" in str(error).lower():
        return "It refuses the login: check the user and password in its address"
    look_up = ", and write socks5h:// to have it look names up" if proxy.startswith(("socks5:", "socks4:")) else ""
    return f"Check that it runs and lets that host through{look_up}"
