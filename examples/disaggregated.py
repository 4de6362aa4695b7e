"""One process prefills, and another decodes with a different backend, layout and block size.

torchrun --standalone --nproc-per-node 2 examples/disaggregated.py
"""

import argparse
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import hal.hf
from hal.transfer import Channel

PREFILL, DECODE = 0, 1
SETTINGS = {
    PREFILL: {"backend": "cpu", "layout": "HND", "block_size": 16},
    DECODE: {"backend": "reference", "layout": "NHD", "block_size": 24},
}


def prefill(engine: hal.hf.Engine, channel: Channel, model_name: str, tokens: list[int]) -> None:
    stored = engine.cache.add("request", tokens)  # an earlier request may have left a prefix of these tokens
    with engine.cache.stream_sequence("request", channel, model=model_name):  # each layer leaves as it is finished
        engine.forward({"request": tokens[stored:]})
    engine.cache.free("request")


def decode(engine: hal.hf.Engine, channel: Channel, model_name: str, token: int, count: int) -> list[int]:
    length = engine.cache.receive_sequence("request", channel, model=model_name)
    print(f"{length} tokens went from {SETTINGS[PREFILL]} to {SETTINGS[DECODE]}")
    tokens = [token]
    for _ in range(count):
        tokens.append(int(engine.forward({"request": tokens[-1:]}).argmax()))
    return tokens[1:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The three largest planets of the solar system, from the largest down, are")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with: torchrun --standalone --nproc-per-node 2 examples/disaggregated.py")
    dist.init_process_group("gloo")
    tokenizer, rank = AutoTokenizer.from_pretrained(args.model), dist.get_rank()
    prompt = tokenizer.encode(args.prompt)
    if dist.get_world_size() != 2 or len(prompt) < 2:
        parser.error("it takes two processes, and a prompt of two or more tokens")
    # In bfloat16, any two correct kernels sooner or later choose different tokens.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    engine = hal.hf.Engine(model, memory="256MiB", **SETTINGS[rank])
    dist.barrier()
    with Channel([PREFILL], [DECODE]) as channel:
        if rank == PREFILL:
            prefill(engine, channel, args.model, prompt[:-1])  # the decoder runs the last token, to get its logits
            engine.cache.reset_prefixes()
            tokens = engine.generate([prompt], args.max_new_tokens, eos_token_id=[])[0]
        else:
            tokens = decode(engine, channel, args.model, prompt[-1], args.max_new_tokens)
    results = [torch.tensor(tokens) for _ in SETTINGS]
    dist.all_gather(results, torch.tensor(tokens))
    dist.destroy_process_group()
    same = torch.equal(*results)
    if rank == DECODE:
        print(f"{tokenizer.decode(prompt + tokens)!r}\nThe same tokens as a single process: {same}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
