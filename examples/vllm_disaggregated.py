"""One vLLM process prefills a prompt, and another, with a different block size, decodes from its cache.

    HAL_VLLM=1 python examples/vllm_disaggregated.py

They share only a folder. An engine without a connector then shows that the tokens are the same.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from typing import Any

import vllm
from vllm.config import KVTransferConfig

PROMPT = random.Random(0).choices(range(3, 256), k=700)
NEW_TOKENS = 16


def connector(role: str, store: str) -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector="PrefixStoreConnector",
        kv_connector_module_path="hal.vllm.connector",
        kv_role=role,
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"prefix_store": store, "staging_memory": "128MiB"},
    )


def generate(arguments: argparse.Namespace, new_tokens: int, **options: Any) -> vllm.RequestOutput:
    """Starts an engine, and gives its greedy reply to the prompt."""
    llm = vllm.LLM(arguments.model, **arguments.options | options)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    [result] = llm.generate([PROMPT], sampling, use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--options",
        type=json.loads,
        default={"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "kv_cache_memory_bytes": 2**28},
        help="the arguments of vllm.LLM, as JSON",
    )
    parser.add_argument("--prefill-into", metavar="STORE", help="be the process that prefills")
    arguments = parser.parse_args()

    if arguments.prefill_into:
        producer = connector("kv_producer", arguments.prefill_into)
        generate(arguments, 1, block_size=16, kv_transfer_config=producer)
        return

    with tempfile.TemporaryDirectory() as store:
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--prefill-into", store], check=True)
        consumer = connector("kv_consumer", store)
        decoded = generate(arguments, NEW_TOKENS, block_size=32, kv_transfer_config=consumer)
    alone = generate(arguments, NEW_TOKENS, block_size=16)

    print(f"The decoder loaded {decoded.num_cached_tokens} of {len(PROMPT)} prompt tokens from the store.")
    if not decoded.num_cached_tokens or decoded.outputs[0].token_ids != alone.outputs[0].token_ids:
        sys.exit(f"It gave {decoded.outputs[0].token_ids}, and a single process {alone.outputs[0].token_ids}.")
    print(f"It gave the same tokens as a single process: {decoded.outputs[0].token_ids}")


if __name__ == "__main__":
    main()
