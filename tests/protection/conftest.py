import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.protection.levels import LEVELS, choose


@pytest.fixture(params=LEVELS)
def level(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture
def redirected(monkeypatch):
    return choose("redirected", monkeypatch)


@pytest.fixture
def denied(monkeypatch):
    return choose("denied", monkeypatch)


@pytest.fixture
def server():
    """It notes every request, and answers with what ``answer`` makes of its path and body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            mock.requests.append(f"{self.command} {self.path}")
            mock.bodies.append(body)
            answer = json.dumps(mock.answer(self.path, body)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        address = f"http://127.0.0.1:{listening.server_port}"
        mock = SimpleNamespace(address=address, requests=[], bodies=[], answer=lambda *_: {"real": True})
        threading.Thread(target=listening.serve_forever, args=(0.02,), daemon=True).start()
        yield mock
        listening.shutdown()
