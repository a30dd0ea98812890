"""The `openai` client for one server, made so that each secret goes only to its owner.

Left to itself, that client reads OpenAI's keys, organisation, project and extra headers from the
environment, and sends them to whichever server it is given. So every request passes through
`_sign` on its way out, which decides by the request's own address what it may carry.
"""

from __future__ import annotations

import ipaddress
import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

if TYPE_CHECKING:
    from openai import OpenAI

OPENAI_KEY, OTHER_KEY = "OPENAI_API_KEY", "MWI_API_KEY"

_HARMLESS = {"host", "accept", "accept-encoding", "content-type", "content-length"}
"""The only headers of the client's own that go to a server other than OpenAI's."""


def is_openai(url: str) -> bool:
    """Whether the address is that of OpenAI's API, or of one of its regions, over TLS."""
    return bool(re.match(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", url, re.I | re.A))


def key_variable(url: str) -> str:
    return OPENAI_KEY if is_openai(url) else OTHER_KEY


def key(url: str) -> str:
    """The key of the server at `url`, which is empty if none is set."""
    found = os.environ.get(key_variable(url), "").strip()
    if not re.fullmatch(r"[!-~]*", found):
        raise ValueError(f"{key_variable(url)} holds a space or a character that no key has")
    return found


def connect(base_url: str, timeout: float) -> OpenAI:
    """It tries a failed request three times, and follows no redirect."""
    try:
        url = urlsplit(base_url)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[\s\\]|[^ -~\xa1-\U0010ffff]", base_url):
        raise ValueError("the base URL must be an http or https one, as http://localhost:8000/v1")
    try:
        import openai
    except ImportError as error:
        raise ModuleNotFoundError(
            "a language model needs the extra mwi[llm]: in mwi's checkout, pip install '.[llm]'"
        ) from error
    # A proxy would see all of a request that is not encrypted, and cannot reach this machine.
    exposed = (key(base_url) or url.username) and url.scheme == "http"
    direct = exposed or _is_loopback(str(url.hostname))
    return openai.OpenAI(
        base_url=url._replace(query="", fragment="").geturl(),
        default_query=dict(parse_qsl(url.query)),
        api_key="unused",
        timeout=timeout,
        http_client=openai.DefaultHttpxClient(
            follow_redirects=False,
            event_hooks={"request": [_sign]},
            mounts=dict.fromkeys(["all://", "http://", "https://"]) if direct else None,
        ),
    )


def _sign(request: Any) -> None:
    url, headers = str(request.url), request.headers
    # With a password in the address, the HTTP client has put that in place of any key.
    own = {"authorization"} if request.url.userinfo else set()
    if not is_openai(url):
        for name in set(headers) - _HARMLESS - own:
            del headers[name]
        headers["user-agent"] = "mwi"
    if not own:
        headers.pop("authorization", None)
        if key(url):
            headers["authorization"] = f"Bearer {key(url)}"


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
