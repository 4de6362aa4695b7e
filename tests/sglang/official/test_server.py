"""The server as a user starts it, with none of the other tests' imports or patches."""

import subprocess
import sys
import time

import httpx
import psutil

from tests.sglang.official.engines import NEW_TOKENS, assert_follows, free_port, options_for, save_tiny

COUNTER = """
import pathlib
from hal_backends.cpu._kernel import NativeKernel

def register(run=NativeKernel.run):
    def counted(*arguments):
        with pathlib.Path(__file__).with_name("calls").open("a") as calls:
            calls.write("+")
        return run(*arguments)

    NativeKernel.run = counted
"""


def install_counter(folder):
    """A second plugin, which counts the calls of our kernel in any process."""
    (folder / "counter.py").write_text(COUNTER)
    (metadata := folder / "counter-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: counter\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\ncounter = counter:register\n")


def test_one_request(tmp_path):
    model, port = save_tiny(tmp_path, "llama"), free_port()
    install_counter(tmp_path)
    command = [sys.executable, "-m", "sglang.launch_server", "--skip-server-warmup"]
    for name, value in options_for(tmp_path, port=port).items():
        command += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    request = {"input_ids": [5, 6, 7], "sampling_params": sampling, "return_logprob": True}
    with (
        subprocess.Popen(command, cwd=tmp_path) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=None) as client,
    ):
        try:
            while not listens(client):  # pytest's time-out bounds the wait
                assert server.poll() is None, "The server ended."
                time.sleep(0.2)
            reply = client.post("/generate", json=request)
        finally:
            if server.poll() is None:
                for process in [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]:
                    process.kill()
    assert_follows(model, [([5, 6, 7], reply.raise_for_status().json())])
    assert len((tmp_path / "calls").read_text()) == 2 * NEW_TOKENS


def listens(client):
    try:
        return client.get("/model_info").is_success
    except httpx.TransportError:
        return False
