"""Generate text with a transformers model on a paged cache."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from hal._backend.registry import get_backend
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
    engine = Engine(model, **{name: getattr(args, name) for name in _ENGINE_OPTIONS})
    printer = _Printer(tokenizer, args.prompts, prompts, args.chat, quiet=args.json)
    start = time.perf_counter()
    for index, token in engine.stream(prompts, args.max_new_tokens, **{n: getattr(args, n) for n in _SAMPLING_OPTIONS}):
        printer.add(index, token)
    seconds = time.perf_counter() - start
    printer.finish()
    count, backend = sum(map(len, printer.tokens)), engine.cache.backend.name
    if args.json:
        outputs = [
            {"prompt": prompt, "text": printer.text(index), "tokens": printer.tokens[index]}
            for index, prompt in enumerate(args.prompts)
        ]
        speed = {"new_tokens": count, "seconds": seconds, "tokens_per_second": count / seconds}
        print(json.dumps({"model": args.model, "backend": backend, "outputs": outputs, **speed}, indent=2))
    else:
        print(f"{count} tokens in {seconds:.2f} s on {backend}: {count / seconds:.1f} tokens/s", file=sys.stderr)
    return 0


def _load(args: argparse.Namespace, device: torch.device) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if Path(args.model).exists() and not Path(args.model, "config.json").is_file():
        raise HalError(f"{args.model} is not a folder with a config.json. Give a model's folder or its hub name.")
    dtype = args.dtype or ("float32" if device.type == "cpu" else "auto")
    try:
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


class _Printer:
    """Streams the first prompt's text as it comes, and prints the others after it."""

    def __init__(self, tokenizer: Any, prompts: list[str], ids: list[list[int]], chat: bool, quiet: bool) -> None:
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self._tokenizer, self._ids, self._quiet = tokenizer, ids, quiet
        self._openings = [prompt + "\n" * chat for prompt in prompts]
        self._shown = 0

    def text(self, index: int) -> str:
        # A token's leading space can depend on the token before it.
        before = self._ids[index][-4:]
        start, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (before, before + self.tokens[index])
        )
        return str(whole[len(start) :])

    def add(self, index: int, token: int) -> None:
        self.tokens[index].append(token)
        if index == 0 and not self._quiet:
            self._show((self._openings[0] + self.text(0)).rstrip("\ufffd"))  # half of a character waits for the rest

    def finish(self) -> None:
        self._show("\n\n".join(opening + self.text(index) for index, opening in enumerate(self._openings)) + "\n")

    def _show(self, text: str) -> None:
        if not self._quiet:
            encoding = sys.stdout.encoding or "utf-8"
            print(text[self._shown :].encode(encoding, "replace").decode(encoding), end="", flush=True)
            self._shown = max(self._shown, len(text))
