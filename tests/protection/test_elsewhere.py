"""Nothing that would change a store leaves a trial, and reads still do. A local server stands in for every store."""

import asyncio
import json
import os
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import pytest

import batchfit
from batchfit.core.commands import simple_commands
from batchfit.protection import other_programs, web
from batchfit.protection.guard import guarded
from tests.protection.levels import run_guarded
from tests.protection.test_levels import TRAINING


def by_urllib(method, url):
    request = urllib.request.Request(url, None if method == "GET" else b"weights", method=method)
    with urllib.request.urlopen(request) as response:
        return response.status, json.load(response)


def by_requests(method, url):
    response = pytest.importorskip("requests").request(method, url, data=None if method == "GET" else b"weights")
    return response.status_code, response.json()


def by_httpx(method, url):
    response = pytest.importorskip("httpx").request(method, url)
    return response.status_code, response.json()


def by_async_httpx(method, url):
    async def send():
        async with pytest.importorskip("httpx").AsyncClient() as client:
            return await client.request(method, url)

    response = asyncio.run(send())
    return response.status_code, response.json()


def by_aiohttp(method, url):
    async def send():
        async with pytest.importorskip("aiohttp").ClientSession() as session, session.request(method, url) as response:
            return response.status, await response.json()

    return asyncio.run(send())


@pytest.mark.parametrize("send", [by_urllib, by_requests, by_httpx, by_async_httpx, by_aiohttp])
def test_only_reads_and_allowed_posts_leave(server, send):
    url, host = f"{server.address}/last.pt", server.address.removeprefix("http://")
    with guarded([]) as view:
        assert [send(method, url) for method in ("PUT", "PATCH", "DELETE", "POST")] == [(200, {})] * 4
        assert send("GET", url) == (200, {"real": True})
        assert view.held_back() == [f"{method} {url}" for method in ("DELETE", "PATCH", "POST", "PUT")]
    with guarded([host]):
        assert (send("POST", url), send("PUT", url)) == ((200, {"real": True}), (200, {}))
    assert server.requests == ["GET /last.pt", "POST /last.pt"]
    assert send("PUT", url) == (200, {"real": True})


def test_a_connection_serves_a_read_after_a_write_that_was_held_back(server):
    with guarded([]), pytest.importorskip("requests").Session() as session:
        answers = [session.request(method, server.address).json() for method in ("GET", "PUT", "GET")]
    assert answers == [{"real": True}, {}, {"real": True}]


@pytest.mark.parametrize(
    ("method", "url", "body", "leaves"),
    [
        ("POST", "http://a/graphql", '{"query": "query Run { id }"}', True),
        ("POST", "http://a/graphql", '{"query": "fragment F on R { id } mutation Delete { id }"}', False),
        ("POST", "http://a/graphql", None, False),
        ("POST", "http://a/api/datasets/me/rows/paths-info/main", None, True),
        ("POST", "http://a/me/model.git/info/lfs/objects/batch", b'{"operation": "download"}', True),
        ("POST", "http://a/me/model.git/info/lfs/objects/batch", b'{"operation": "upload"}', False),
        ("POST", "http://a/api/2.0/mlflow/runs/search", None, True),
        ("POST", "http://a/api/2.0/mlflow/registered-models/alias", None, False),
        ("POST", "http://a/v2.23/tasks.get_all", None, True),
        ("POST", "http://a/v2.23/tasks.reset", None, False),
        ("POST", "https://judge:8000/score", None, True),
        ("POST", "https://judge/score", None, False),
        ("PUT", "http://a/latest/api/token", None, False),
    ],
)
def test_which_requests_only_ask(method, url, body, leaves):
    view = SimpleNamespace(spec=SimpleNamespace(names=["judge:8000"]), note=lambda *_: None)
    assert web.may_leave(view, method, url, body) is leaves


def test_what_is_listed_holds_no_key(server):
    with guarded([]) as view:
        address = server.address.replace("//", "//me:hunter2@")
        by_requests("POST", f"{address}/hooks/a1B2c3D4e5F6g7H8i9J0k1?key=hunter2")
        assert view.held_back() == [f"POST {server.address}/hooks/***"]


def test_boto3_downloads_and_neither_uploads_nor_deletes(server, tmp_path):
    boto3, keys = pytest.importorskip("boto3"), {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    (tmp_path / "large").write_bytes(bytes(20 << 20))  # in several parts
    store = boto3.client("s3", "us-east-1", endpoint_url=server.address, **keys)
    with guarded([]) as view:
        store.upload_file(str(tmp_path / "large"), "runs", "last.pt")
        store.delete_objects(Bucket="runs", Delete={"Objects": [{"Key": "old.pt"}]})
        assert json.load(store.get_object(Bucket="runs", Key="data")["Body"]) == {"real": True}
        assert view.held_back() == ["s3://runs", "s3://runs/last.pt"]
    assert server.requests == ["GET /runs/data"]


def test_arrows_own_client_uploads_nothing(server):
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow.fs")
    store = arrow.S3FileSystem(access_key="a", secret_key="b", region="us-east-1", endpoint_override=server.address)
    with guarded([]) as view:
        pandas.DataFrame({"a": [7]}).to_parquet("runs/a.parquet", filesystem=store)
        assert view.held_back() == ["s3://runs/a.parquet"]
    assert server.requests == []


def test_a_remote_file_system_is_read_and_not_changed():
    memory = pytest.importorskip("fsspec.implementations.memory")

    class Remote(memory.MemoryFileSystem):
        protocol, store, pseudo_dirs = "remote", {}, [""]

    remote = Remote()
    remote.pipe("/kept", b"7")
    with guarded([]) as view:
        with remote.open("/kept", "w") as file:
            file.write("lost")
        remote.mv("/kept", "/moved")
        remote.rm("/kept")
        assert remote.cat("/kept") == b"7"
        assert view.held_back() == ["remote:///kept", "remote:///moved"]
    assert remote.find("/") == ["/kept"]
    remote.rm("/kept")
    assert remote.find("/") == []


@pytest.mark.parametrize(
    ("script", "acts_elsewhere", "only_reads"),
    [
        ("curl -sL http://a/shard.tar", False, True),
        ("curl -o data.tar http://a/shard.tar", False, False),
        ("curl -T last.pt http://a/", True, True),
        ("curl -X DELETE http://a/", True, True),
        ("aws s3 cp s3://a/shard.tar -", False, True),
        ("aws s3 sync s3://a/data data --profile me", False, False),
        ("aws s3 sync out s3://a/out --profile me", True, False),
        ("aws s3 rm s3://a/out", True, False),
        ("rsync -a out node:out", True, False),
        ("rsync -a out backup", False, False),
        ("git rev-parse HEAD && git status | wc -l", False, True),
        ("git branch -D old", False, False),
        ("cd out; nohup git push &", True, False),
        ("sleep 5; sudo shutdown now", True, False),
        ("CC=gcc x86_64-linux-gnu-g++-12 -c a.cpp 2>/dev/null", False, True),
    ],
)
def test_what_other_programs_do(script, acts_elsewhere, only_reads):
    commands, redirects = simple_commands(["sh", "-c", script])
    assert any(map(other_programs.acts_elsewhere, commands)) is acts_elsewhere
    assert all(map(other_programs.only_reads, commands)) is only_reads
    assert not redirects


def test_a_program_that_a_trial_starts_uploads_nothing(server, level):
    def upload():
        subprocess.run(["curl", "-X", "PUT", server.address], check=True)
        code = f"from urllib.request import *; urlopen(Request({server.address!r}, method='PUT'))"
        subprocess.run([sys.executable, "-c", code], check=True)
        return os.system(f'{sys.executable} -c "{code}"')

    assert (run_guarded(upload, []), server.requests) == (0, [])


def test_a_program_that_needs_the_answer_to_a_post_is_told_how_to_get_it(script, server):
    host = server.address.removeprefix("http://")
    ask = f"json.load(urllib.request.urlopen('{server.address}/score', b''))['real']"
    program = script(f"import urllib.request\n{TRAINING}    {ask}")
    with pytest.raises(batchfit.WorkloadError, match=f"held back POST {server.address}/score.*--allow-writes {host}"):
        program.size(max_size=2)
    assert server.requests == []
    assert program.size(max_size=2, allow_writes=[host]).held_back_writes == []
    assert set(server.requests) == {"POST /score"}


def test_an_upload_at_the_end_may_fail_for_want_of_its_answer(script, server):
    ask = f"print(json.load(urllib.request.urlopen('{server.address}/models', b''))['id'])"
    result = script(f"import urllib.request\n{TRAINING}{ask}").size(max_size=2)
    assert (result.validated, result.held_back_writes, server.requests) == (True, [f"POST {server.address}/models"], [])
