"""`HAL_VLLM=1 vllm serve`, with the engine in a process of its own."""

import json
import socket
import subprocess
import sys
import time

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from hal._cli import main
from hal.vllm._releases import RELEASE
from tests.vllm.official.engines import OPTIONS, records, save_tiny, transfer


@pytest.fixture
def server(tmp_path, calls):
    """A client of the server, and the model that it serves."""
    model = save_tiny(tmp_path, "llama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cache_dtype = "kv_hal_int8_rotated" if RELEASE >= (0, 33) else "int8_per_token_head"
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "kv_cache_dtype": cache_dtype}
    options |= {"served_model_name": "tiny", "kv_transfer_config": transfer(tmp_path, "kv_producer")}
    (tmp_path / "serve.yaml").write_text(json.dumps(options, default=str))
    command = sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--config", tmp_path / "serve.yaml"
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        try:
            while not answers(client):  # pytest's time-out bounds the wait
                assert process.poll() is None, (tmp_path / "log").read_text()
                time.sleep(0.2)
            yield client, model
        finally:
            process.terminate()


def answers(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def test_a_completion_and_what_an_operator_sees_of_the_store(server, calls, tmp_path, capsys):
    client, model = server
    request = {"prompt": "w5 w6 w7", "max_tokens": 4, "temperature": 0}
    reply = client.post("/v1/completions", json=request, timeout=None).raise_for_status().json()
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)[0, 3:]
    assert reply["choices"][0]["text"].split() == [f"w{token}" for token in expected]
    assert calls() == {"attend": 2 * 4, "store": 2 * 4}

    for word in ("w8 ", "w9 "):
        client.post("/v1/completions", json=request | {"prompt": word * 40}, timeout=None).raise_for_status()
    families = text_string_to_metric_families(client.get("/metrics").text)
    shown = {
        x.name.removeprefix("vllm:kv_hal_store_"): x.samples[0].value
        for x in families
        if x.type == "counter" and x.samples
    }
    assert (shown["records_written"], shown["records_failed"]) == (4, 0)
    assert shown["bytes_written"] == sum(record.stat().st_size for record in records(tmp_path))
    assert shown["wait_seconds"] > 0
    assert f"The prefix store at '{tmp_path}/store' is reached" in (tmp_path / "log").read_text()
    main(["store", "info", str(tmp_path / "store")])
    assert "tiny" in capsys.readouterr().out.split()
