"""HTTP requests that could change something never leave a trial. They get an empty answer that says all went well."""

import contextlib
import json
import re
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from batchfit._compat import clients
from batchfit.protection.patching import Handler, Handlers
from batchfit.protection.view import View

Function = Callable[..., Any]

_READING_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")
# POSTs that only ask, by the end of their path.
_READING_PATHS = re.compile(
    r"/api/(models|datasets|spaces)/.+/paths-info/.+"  # the Hub
    r"|/api/\d\.\d/mlflow/.+/search"
    r"|/\w+\.(get_\w+|login|info)"  # ClearML
    r"|/(oauth2?|openid-connect)(/v[\d.]+)?/token"  # signing in, which a download needs
)
_GOOGLE_SIGN_IN = ("oauth2.googleapis.com", "sts.googleapis.com")
# Every download from S3 on an EC2 machine begins with this PUT. It goes to the machine's own hypervisor.
_EC2_SIGN_IN = re.compile(r"http://(169\.254\.169\.254|\[fd00:ec2::254\])(:80)?/latest/api/token")
_BODY = b"{}"
_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n" + _BODY
_LIKE_A_SECRET = re.compile(r"(?=[\w:-]*\d)(?=[\w:-]*[A-Za-z])[\w:-]{20,}")  # a webhook's address holds its key


def is_graphql_read(query: str) -> bool:
    return not re.search(r"(^|})\s*mutation\b", re.sub(r"#.*", "", query))


def is_allowed_host(view: View, url: str) -> bool:
    address = urlsplit(url)
    port = address.port or {"http": 80, "https": 443}.get(address.scheme)
    return bool({address.hostname, f"{address.hostname}:{port}"} & set(view.spec.names))


def may_leave(view: View, method: str, url: str, body: object = None) -> bool:
    """Notes a request that may not."""
    method = method.upper()
    address = urlsplit(url)
    if method in _READING_METHODS or _EC2_SIGN_IN.fullmatch(url):
        return True
    if method == "POST" and (is_allowed_host(view, url) or _only_asks(url, body)):
        return True
    host = address.netloc.rpartition("@")[2]
    remedy = "It got an empty answer."
    if method == "POST":
        remedy += f" If the program needs the real one, and may send this in every trial, pass --allow-writes {host}."
    view.note(f"{method} {address.scheme}://{host}{_LIKE_A_SECRET.sub('***', address.path)}", remedy)
    return False


def _only_asks(url: str, body: object) -> bool:
    address = urlsplit(url)
    if address.hostname in _GOOGLE_SIGN_IN or any(
        one.end() == len(address.path) for one in _READING_PATHS.finditer(address.path)
    ):
        return True
    if not address.path.endswith(("/graphql", "/info/lfs/objects/batch")):
        return False
    with contextlib.suppress(TypeError, ValueError, KeyError):
        asked: Any = json.loads(body) if isinstance(body, (str, bytes)) else body
        return is_graphql_read(asked["query"]) if "query" in asked else bool(asked["operation"] == "download")
    return False


def _remember_body(
    _: View, original: Function, connection: Any, method: str, url: str, *rest: Any, **named: Any
) -> Any:
    vars(connection)["batchfit_body"] = rest[0] if rest else named.get("body")
    return original(connection, method, url, *rest, **named)


def _begin_request(
    view: View, original: Function, connection: Any, method: str, url: str, *rest: Any, **named: Any
) -> None:
    """``urllib``, ``requests`` and ``botocore`` all come through here."""
    own = vars(connection)
    own.pop("send", None)
    if not may_leave(view, method, _address_of(connection, url), own.pop("batchfit_body", None)):
        if connection.sock:
            connection.sock.close()
        connection.sock, server = socket.socketpair()
        with server:
            server.sendall(_ANSWER)
        own["send"] = lambda data: None
    original(connection, method, url, *rest, **named)


def _address_of(connection: Any, url: str) -> str:
    if "://" in url.partition("?")[0]:  # it is told to a proxy
        return url
    host, port = clients.destination_of(connection)
    scheme = "https" if connection.default_port == 443 else "http"
    host = f"[{host}]" if ":" in host and "[" not in host else host
    return f"{scheme}://{host}{url}" if port == connection.default_port else f"{scheme}://{host}:{port}{url}"


def _httpx_handler(package: str, is_async: bool) -> Handler:
    def handler(view: View, original: Function, transport: object, request: Any) -> object:
        httpx = sys.modules[package]
        body = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
        if may_leave(view, request.method, str(request.url), body):
            return original(transport, request)
        response = httpx.Response(200, headers={"Content-Type": "application/json"}, stream=httpx.ByteStream(_BODY))
        return _awaitable(response) if is_async else response

    return handler


async def _awaitable(value: object) -> object:
    return value


def _send_with_aiohttp(view: View, original: Function, session: Any, method: str, url: object, **named: Any) -> object:
    address = clients.base_url_of(session).rstrip("/") if "://" not in str(url) else ""
    address += f"/{str(url).lstrip('/')}" if address else str(url)
    if may_leave(view, method, address, named.get("json") or named.get("data")):
        return original(session, method, url, **named)
    return _empty_aiohttp_answer()


async def _empty_aiohttp_answer() -> object:
    """Its responses cannot be made by hand, so a server of our own gives one."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=_answer_once, args=(server,), daemon=True).start()
        async with sys.modules["aiohttp"].ClientSession() as session:
            response = await session.get(f"http://127.0.0.1:{server.getsockname()[1]}")
            await response.read()
            return response


def _answer_once(server: socket.socket) -> None:
    with contextlib.suppress(OSError), server.accept()[0] as client:
        client.recv(1 << 16)
        client.sendall(_ANSWER)


HANDLERS: Handlers = {
    "http.client": {"HTTPConnection:request": _remember_body, "HTTPConnection:putrequest": _begin_request},
    "urllib3.connection": {"HTTPConnection:request": _remember_body},
    "aiohttp": {f"ClientSession:{clients.AIOHTTP_REQUEST}": _send_with_aiohttp},
    **{
        package: {
            "HTTPTransport:handle_request": _httpx_handler(package, is_async=False),
            "AsyncHTTPTransport:handle_async_request": _httpx_handler(package, is_async=True),
        }
        for package in ("httpx", "httpx2")
    },
}
