import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from dataset_files import assert_holds, write_flat
from toy_data import make_toy_arrays

from poisonkit.data.sources import d4rl
from poisonkit.data.sources.cache import get_cache_size
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError

NAME, FILE = "hopper-medium-replay-v2", "hopper_medium_replay-v2.hdf5"
ARRAYS = make_toy_arrays(1000, 11, 3)


class Host(BaseHTTPRequestHandler):
    """The first part of a path says how to behave."""

    def do_GET(self):
        self.server.requests.append(self.path)
        content, behaviour = self.server.content, self.path.split("/")[1]
        if behaviour == "flaky":
            return self.send_flaky_response(content)
        body = {"wrong": content[::-1], "long": content * 2}.get(behaviour, content)
        self.send_response(403 if behaviour == "forbidden" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:70_000] if behaviour == "short" else body)

    def send_flaky_response(self, content):
        """First 503, then 70,000 bytes of the file, then the requested range."""
        attempt, start = len(self.server.requests), int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.range_starts.append(start)
        self.send_response({1: 503, 2: 200}.get(attempt, 206))
        self.send_header("Retry-After", "7")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write({1: b"", 2: content[:70_000]}.get(attempt, content[start:]))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, empty_cache, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Host) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.range_starts, server.sleeps = [], []
        monkeypatch.setattr("poisonkit.data.sources.download.time", SimpleNamespace(sleep=server.sleeps.append))
        server.content = write_flat(tmp_path / FILE, ARRAYS, compress=True).read_bytes()
        release = d4rl.Release(1000, len(server.content), hashlib.sha256(server.content).hexdigest())
        monkeypatch.setitem(d4rl.RELEASES, NAME, release)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("POISONKIT_D4RL_URL", f"{server.url}/good")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once_and_again_if_damaged(server):
    dataset = load(NAME)
    assert_holds(load(NAME), ARRAYS)
    assert (dataset.env, dataset.note, server.requests) == ("Hopper-v4", None, [f"/good/{FILE}"])
    dataset.path.write_bytes(server.content[:-1] + b"x")
    assert_holds(load(NAME), ARRAYS)
    assert len(server.requests) == 2


def test_the_second_host_is_used_if_the_first_fails(server, monkeypatch):
    monkeypatch.setattr(d4rl, "HOSTS", (f"{server.url}/short", f"{server.url}/good"))
    monkeypatch.delenv("POISONKIT_D4RL_URL")
    assert_holds(load(NAME), ARRAYS)


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [("forbidden", "answered 403"), ("short", "stopped early"), ("wrong", "wrong checksum"), ("long", "more than")],
)
def test_a_failed_download_caches_nothing_and_offers_a_local_path(server, monkeypatch, behaviour, message):
    monkeypatch.setenv("POISONKIT_D4RL_URL", f"{server.url}/{behaviour}")
    with pytest.raises(PoisonkitError, match=f"{message}.*\nPut the file at .*{FILE}"):
        load(NAME)
    assert get_cache_size() == 0


def test_a_transient_failure_is_retried_and_resumed(server, monkeypatch):
    monkeypatch.setenv("POISONKIT_D4RL_URL", f"{server.url}/flaky")
    assert_holds(load(NAME), ARRAYS)
    assert server.sleeps == [7, 4]
    assert server.range_starts[:2] == [0, 0]
    assert 0 < server.range_starts[2] <= 70_000


def test_a_tls_error_is_named_and_not_retried(server, monkeypatch):
    monkeypatch.setattr(Host, "handle", lambda host: host.wfile.write(b"not a TLS record") and host.rfile.read1())
    monkeypatch.setenv("POISONKIT_D4RL_URL", server.url.replace("http:", "https:"))
    with pytest.raises(PoisonkitError, match=r"TLS handshake \(\[SSL"):
        load(NAME)
    assert not server.sleeps


def test_a_proxy_error_is_named(server, monkeypatch):
    monkeypatch.setenv("POISONKIT_D4RL_URL", server.url.replace("http:", "https:"))
    monkeypatch.setenv("https_proxy", server.url)  # which does not implement CONNECT
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(PoisonkitError, match=r"through the proxy \(.*501"):
        load(NAME)


def test_the_users_directory_takes_precedence(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    assert load(NAME).path == tmp_path / FILE
    assert not caplog.text
    write_flat(tmp_path / FILE, ARRAYS)
    load(NAME)
    assert "published checksum" in caplog.text
    with pytest.raises(PoisonkitError, match=r"hopper_expert-v2\.hdf5"):
        load("hopper-expert-v2")
    write_flat(tmp_path / "hopper_expert-v2.hdf5", ARRAYS)
    assert_holds(load("hopper-expert-v2"), ARRAYS)
    assert not server.requests


def test_ant_is_read_from_the_users_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    with pytest.raises(PoisonkitError, match=r"Put it at .*ant_medium-v2\.hdf5"):
        load("ant-medium-v2")
    write_flat(tmp_path / "ant_medium-v2.hdf5", make_toy_arrays(20, 111, 8))
    assert load("ant-medium-v2").task.observation_size == 111
