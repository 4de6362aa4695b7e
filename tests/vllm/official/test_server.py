"""`HAL_VLLM=1 vllm serve`, with the engine in a process of its own."""

import json
import socket
import subprocess
import sys
import time

import httpx
import pytest
import torch

from hal.vllm._releases import RELEASE
from tests.vllm.official.engines import OPTIONS, save_tiny


@pytest.fixture
def server(tmp_path, calls):
    """A client of the server, and the model that it serves."""
    model = save_tiny(tmp_path, "llama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cache_dtype = "kv_hal_int8_rotated" if RELEASE >= (0, 33) else "int8_per_token_head"
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "kv_cache_dtype": cache_dtype}
    (tmp_path / "serve.yaml").write_text(json.dumps(options))
    command = sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--config", tmp_path / "serve.yaml"
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        try:
            while not answers(client):  # pytest's time-out bounds the wait
                assert process.poll() is None, "The server ended."
                time.sleep(0.2)
            yield client, model
        finally:
            process.terminate()


def answers(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def test_a_completion(server, calls):
    client, model = server
    request = {"prompt": "w5 w6 w7", "max_tokens": 4, "temperature": 0}
    reply = client.post("/v1/completions", json=request, timeout=None).raise_for_status().json()
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)[0, 3:]
    assert reply["choices"][0]["text"].split() == [f"w{token}" for token in expected]
    assert calls() == {"attend": 2 * 4, "store": 2 * 4}
