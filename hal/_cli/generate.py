"""Generate text with a transformers model on a paged cache."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from hal._backend.registry import get_backend
from hal._cli.output import progress_bars
from hal._cli.reply import Reply
from hal._core.dtypes import FLOATS
from hal._core.errors import HalError, summarise

_ENGINE_OPTIONS = ("backend", "memory", "max_batch_tokens", "evict_to_tokens", "kv_dtype", "kv_scales", "block_size")
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a hub name or a folder")
    add("prompts", nargs="+", metavar="prompt", help="one or more, run as a batch")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--dtype", choices=FLOATS, help="the model's; default: float32 on a CPU, else as saved")
    add("--backend", help="default: the best one")
    add("--device", help="such as cuda:1; default: the backend's")
    add(
        "--kv-dtype",
        metavar="DTYPE",
        help="the cache's format: float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, int8, int4",
    )
    add("--kv-scales", choices=("layer", "token"), help="default: layer for fp8, token for integers")
    add("--block-size", type=int, default=16, metavar="N", help="default: 16")
    add("--memory", metavar="SIZE", help="the cache's size, such as 2GiB; default: what the prompts need")
    add("--max-batch-tokens", type=int, metavar="N", help="the most tokens in one step")
    add("--evict-to-tokens", type=int, metavar="N", help="after the prompt, keep N keys a head on average")
    add("--prefix-store", metavar="PLACE", help="a folder or a redis:// URL that keeps prefixes between runs")
    add("--temperature", type=float, metavar="T", help="default: greedy, or 1 with --top-k, --top-p or --min-p")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="R")
    add("--seed", type=int, metavar="N")


def run(args: argparse.Namespace) -> int:
    from hal.hf import Engine

    model, tokenizer = _load(args, get_backend(args.backend, device=args.device).device)
    prompts = [_encode(tokenizer, prompt, args.chat) for prompt in args.prompts]
    stop_tokens = _stop_tokens(model, tokenizer, args.chat)
    engine = Engine(model, prefix_store=args.prefix_store, **{name: getattr(args, name) for name in _ENGINE_OPTIONS})
    sampling = {name: getattr(args, name) for name in _SAMPLING_OPTIONS}
    replies = [Reply(tokenizer, prompt, stop_tokens) for prompt in prompts]
    openings = [prompt + "\n" if args.chat else prompt for prompt in args.prompts]

    start = time.perf_counter()
    for index, token in engine.stream(prompts, args.max_new_tokens, eos_token_id=stop_tokens, **sampling):
        piece = replies[index].add(token)
        if index == 0 and not args.json:  # the first reply streams, and the others follow it
            print(openings[0] + piece, end="")
            openings[0] = ""
    seconds = time.perf_counter() - start
    if args.prefix_store is not None:
        engine.cache.flush()
    last_pieces = [reply.flush() for reply in replies]

    count, backend = sum(len(reply.tokens) for reply in replies), engine.cache.backend.name
    if args.json:
        outputs = [
            {"prompt": prompt, "text": reply.text, "tokens": reply.tokens}
            for prompt, reply in zip(args.prompts, replies, strict=True)
        ]
        speed = {"new_tokens": count, "seconds": seconds, "tokens_per_second": count / seconds}
        print(json.dumps({"model": args.model, "backend": backend, "outputs": outputs, **speed}, indent=2))
    else:
        unprinted = [last_pieces[0], *(reply.text for reply in replies[1:])]
        print("\n\n".join(opening + text for opening, text in zip(openings, unprinted, strict=True)))
        print(f"{count} tokens in {seconds:.2f} s on {backend}: {count / seconds:.1f} tokens/s", file=sys.stderr)
    return 0


def _load(args: argparse.Namespace, device: torch.device) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    if Path(args.model).exists() and not Path(args.model, "config.json").is_file():
        raise HalError(f"{args.model} is not a folder with a config.json. Give a model's folder or its hub name.")
    dtype = args.dtype or ("float32" if device.type == "cpu" else "auto")
    try:
        with progress_bars() as shown:
            if not shown:
                transformers.logging.disable_progress_bar()
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                args.model, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    except Exception as error:
        raise HalError(
            f"Cannot load {args.model}. Give a model's folder or its hub name. ({summarise(error)})"
        ) from None
    if loading["missing_keys"]:  # transformers fills them with random numbers
        raise HalError(
            f"{args.model} lacks weights, such as {min(loading['missing_keys'])}. Give a whole causal model."
        )
    return model.to(device), tokenizer


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    prompt = prompt.encode(errors="surrogateescape").decode(errors="replace")
    if not chat:
        return list(tokenizer(prompt)["input_ids"])
    if not tokenizer.chat_template:
        raise HalError("This model has no chat template. Drop --chat.")
    turns = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"])


def _stop_tokens(model: Any, tokenizer: Any, chat: bool) -> list[int]:
    """The model's EOS tokens. A chat also stops at the tokenizer's, since a fine-tune may name its own only there."""
    declared = model.generation_config.eos_token_id
    tokens = list(declared) if isinstance(declared, list | tuple) else [declared]
    if chat:
        tokens += [tokenizer.eos_token_id, getattr(tokenizer, "eot_token_id", None)]
    return [token for token in tokens if token is not None]
