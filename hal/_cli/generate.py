"""`hal generate` runs a transformers model on a paged cache."""

import argparse
import json
import time
import warnings
from collections.abc import Iterable

from hal._cli.output import Progress, counted
from hal._cli.prompts import gather_prompts
from hal._cli.reply import Reply, Transcript

_ENGINE_OPTIONS = (
    *("backend", "memory", "max_batch_tokens", "evict_to_tokens", "block_size", "prefix_store"),
    *("kv_dtype", "value_dtype", "rotate", "kv_scales"),
)
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def run(args: argparse.Namespace) -> None:
    progress = Progress(args.quiet)
    texts, chat = gather_prompts(args, progress), args.chat or args.system is not None

    progress.stage("importing torch and transformers")
    import hal.hf  # before `checkpoint`, because it explains a missing transformers
    from hal._cli import checkpoint
    from hal.hf._engine.sampling import Sampling

    sampling = {name: getattr(args, name) for name in _SAMPLING_OPTIONS}
    Sampling(**sampling)  # the engine would refuse these too, but only once the model has loaded
    device = hal.get_backend(args.backend, device=args.device).device
    progress.stage(f"loading {args.model}")
    tokenizer, context = checkpoint.load_tokenizer(args.model, args.quiet)
    checkpoint.refuse_huge_prompts(tokenizer, texts, args.system, context)
    prompts = [checkpoint.encode(tokenizer, text, chat, args.system) for text in texts]
    model = checkpoint.load_model(args.model, args.dtype, device, args.quiet)
    stop_tokens = checkpoint.stop_tokens(model, tokenizer, chat)
    notes = [
        *checkpoint.unused_settings(model.generation_config, sampling),
        *checkpoint.overlong_prompts(context, prompts, args.max_new_tokens),
    ]
    for note in notes:
        warnings.warn(note, stacklevel=1)

    progress.stage("checking that the paged cache gives the model's own results")
    engine = hal.hf.Engine(model, frozen=True, **{name: getattr(args, name) for name in _ENGINE_OPTIONS})
    replies = [Reply(tokenizer, prompt, stop_tokens) for prompt in prompts]

    prompt_tokens = sum(map(len, prompts))
    progress.stage(f"running {counted(len(prompts), 'prompt')} ({counted(prompt_tokens, 'token')} in all)")
    start = time.perf_counter()
    tokens = engine.stream(prompts, args.max_new_tokens, eos_token_id=stop_tokens, **sampling)
    if args.json:
        _collect(tokens, replies, args.max_new_tokens, progress)
    else:
        Transcript([text + "\n" if chat else text for text in texts], replies, args.max_new_tokens).print(tokens)
    seconds = time.perf_counter() - start
    if args.prefix_store is not None:
        progress.stage("waiting for the prefix store")
        engine.cache.flush()

    count, backend = sum(len(reply.tokens) for reply in replies), engine.cache.backend.name
    stats = engine.cache.stats()
    from_store = stats.tiers["store"].hit_tokens if "store" in stats.tiers else 0
    if args.json:
        outputs = [
            {"prompt": text, "text": reply.text, "tokens": reply.tokens, "finish_reason": reply.finish_reason}
            for text, reply in zip(texts, replies, strict=True)
        ]
        speed = {"new_tokens": count, "seconds": seconds, "tokens_per_second": count / seconds}
        report = {"model": args.model, "backend": backend, "outputs": outputs, **speed, "notes": notes}
        print(json.dumps(report | {"tokens_from_store": from_store}, indent=2))
    else:
        if args.prefix_store is not None:
            progress.result(f"The store supplied {from_store:,} of the prompts' {counted(prompt_tokens, 'token')}.")
        for number, reply in enumerate(replies, 1):
            progress.result(_why_it_stopped(reply, "The reply" if len(replies) == 1 else f"Reply {number}"))
        progress.result(f"{count} tokens in {seconds:.2f} s on {backend}: {count / seconds:.1f} tokens/s")


def _collect(tokens: Iterable[tuple[int, int]], replies: list[Reply], most_tokens: int, progress: Progress) -> None:
    for count, (index, token) in enumerate(tokens, 1):
        replies[index].add(token)
        progress.count(f"generated {count:,} of at most {counted(most_tokens * len(replies), 'token')}")
    for reply in replies:
        reply.flush()


def _why_it_stopped(reply: Reply, name: str) -> str:
    if reply.finish_reason == "stop":
        reason = "the model gave a stop token"
    else:
        reason = "it reached the length limit, which --max-new-tokens raises"
    return f"{name} stopped after {counted(len(reply.tokens), 'token')}: {reason}."
