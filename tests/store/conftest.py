import shutil
import socket
import subprocess
import tempfile
import time
from types import SimpleNamespace

import pytest

from hal._store import records

PASSWORD = "s3cret-word"


@pytest.fixture
def server(tmp_path):
    """A Redis or Valkey server on loopback. It stops by itself, even if the tests are killed."""
    redis = pytest.importorskip("redis")
    program = shutil.which("redis-server") or shutil.which("valkey-server") or pytest.skip("it needs redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    folder = tempfile.TemporaryDirectory()  # `tmp_path` may be too long for a socket's address
    unix_socket = f"{folder.name}/socket"
    options += ["--unixsocket", unix_socket]
    process = subprocess.Popen(["timeout", "-s9", "300", program, *options], cwd=tmp_path, stdout=subprocess.DEVNULL)
    url = f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
    client = redis.Redis.from_url(url)
    try:
        for _ in range(500):
            with socket.socket() as attempt:
                if attempt.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.02)
        pid = client.info()["process_id"]
        yield SimpleNamespace(url=url, client=client, pid=pid, password=PASSWORD, socket=unix_socket)
        records._drain_all()  # or a job would fail, and warn, in the next test
    finally:
        subprocess.run(["kill", "-9", "--", f"-{process.pid}"], stderr=subprocess.DEVNULL)
        process.wait()
        folder.cleanup()


@pytest.fixture(params=["folder", "redis"])
def place(request, tmp_path):
    return tmp_path / "store" if request.param == "folder" else request.getfixturevalue("server").url


@pytest.fixture
def wipe(place, request):
    """Empties `place` behind its clients' backs."""
    if isinstance(place, str):
        return request.getfixturevalue("server").client.flushall
    return lambda: shutil.rmtree(place, ignore_errors=True)
