"""What a smaller cache does to SmolLM2's predictions, in float32.

    python -m benchmarks.quality formats [TEXT_FILE]
    python -m benchmarks.quality eviction [CHART.svg]

By default the text is the language reference that comes with Python, in `pydoc_data`.
"""

import random
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import hal
import hal.hf
from benchmarks.timing import row, run_named

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
TOKENIZER = transformers.AutoTokenizer.from_pretrained(NAME)
PROMPT, FOLLOWING, TRIALS, SHARES = 1000, 64, 8, (2, 4, 8, 16)
_FP8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"
_ROTATABLE = {
    "int8": {"kv_dtype": "int8", "kv_scales": "token"},
    "int8, int4 values": {"kv_dtype": "int8", "value_dtype": "int4", "kv_scales": "token"},
    "int4": {"kv_dtype": "int4", "kv_scales": "token"},
    "nvfp4": {"kv_dtype": "nvfp4", "kv_scales": "layer"},
    "mxfp4": {"kv_dtype": "mxfp4"},
}
FORMATS = {
    **{f"{x}, {scales} scales": {"kv_dtype": x, "kv_scales": scales} for x in _FP8 for scales in ("layer", "token")},
    "float8_e4m3fn, nvfp4 values": {"kv_dtype": "float8_e4m3fn", "value_dtype": "nvfp4", "kv_scales": "layer"},
    **{
        name + ", rotated" * rotate: options | {"rotate": rotate}
        for name, options in _ROTATABLE.items()
        for rotate in (False, True)
    },
}
POLICIES = {
    "Per-head budgets": {},
    "Equal budgets": {"equal_heads": True},
    "Recent and first four": {
        "equal_heads": True,
        "scorer": lambda layer, scores, positions, slots: torch.where(positions < 4, 1e9, positions.float()),
    },
}


def encode(text: str) -> list[int]:
    return TOKENIZER(text, verbose=False)["input_ids"]


def passages(length: int) -> list[list[int]]:
    texts = (encode(" ".join(text.split())) for _, text in sorted(topics.items()))
    return [tokens[:length] for tokens in texts if len(tokens) >= length][:TRIALS]


def pass_key_trials() -> list[tuple[list[int], list[int]]]:
    """Prompts that hide a five-digit key at evenly spread depths, each with its answer."""
    generator, trials = random.Random(0), []
    filler = encode(" The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again.")
    for trial in range(TRIALS):
        key = generator.randrange(10_000, 100_000)
        opening = encode("There is a pass key hidden in this text. Find it and remember it.")
        fact = encode(f" The pass key is {key}. Remember it. {key} is the pass key.")
        question = encode(" What is the pass key? The pass key is")
        count = (PROMPT - len(opening + fact + question)) // len(filler)
        before = count * (2 * trial + 1) // (2 * TRIALS)
        trials.append((opening + filler * before + fact + filler * (count - before) + question, encode(f" {key}")))
    return trials


def divergence(right: torch.Tensor, logits: torch.Tensor) -> float:
    """The mean KL divergence of logits [tokens, vocab] from the right ones, in nats."""
    right, logits = right.log_softmax(1), logits.log_softmax(1)
    return float((right.exp() * (right - logits)).sum(1).mean())


def follow(engine: hal.hf.Engine, prompt: list[int], rest: list[int], eviction: hal.Eviction | None) -> torch.Tensor:
    """The logits for each token of `rest`, and one more, after the prompt has been run and compressed."""
    hit = engine.cache.add(0, prompt, eviction=eviction)
    logits = engine.forward({0: prompt[hit:]}), engine.forward({0: rest}, every_token=True)
    engine.cache.free(0)
    return torch.cat(logits)


def passages_of_file(path: str, length: int) -> list[list[int]]:
    tokens = encode(Path(path).read_text(encoding="utf-8-sig"))
    if len(tokens) < length:
        sys.exit(f"{path} has {len(tokens)} tokens, but a passage needs {length}.")
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)][:TRIALS]


def formats(text_file: str | None = None) -> None:
    texts = passages(512) if text_file is None else passages_of_file(text_file, 512)

    def run(**options: str | bool | None) -> tuple[torch.Tensor, float]:
        engine = hal.hf.Engine(MODEL, memory="256MiB", **options)
        logits = torch.cat([follow(engine, text[:256], text[256:], None)[1:] for text in texts])
        layer = engine.cache.layers[0]
        return logits, len(engine.cache.layers) * layer.nbytes / layer.num_blocks / layer.spec.block_size

    right, size = run()
    row("Format", "Bytes a token", "KL divergence, nats", "Same top token")
    row("float32", f"{size:,.0f}", "0", "100%")
    for title, options in FORMATS.items():
        logits, size = run(**options)
        same = (logits.argmax(1) == right.argmax(1)).float().mean()
        row(title, f"{size:,.0f}", f"{divergence(right, logits):.4f}", f"{same:.1%}")


def eviction(chart: str | None = None) -> None:
    engine = hal.hf.Engine(MODEL, memory="512MiB", evict_to_tokens=PROMPT)
    settings = {(name, share): hal.Eviction(PROMPT // share, **POLICIES[name]) for name in POLICIES for share in SHARES}
    divergences, found = {setting: [] for setting in settings}, dict.fromkeys([None, *settings], 0)
    for text in passages(PROMPT + FOLLOWING):
        right = follow(engine, text[:PROMPT], text[PROMPT:], None)[1:]
        for setting, policy in settings.items():
            divergences[setting].append(divergence(right, follow(engine, text[:PROMPT], text[PROMPT:], policy)[1:]))
    for prompt, answer in pass_key_trials():
        for setting in found:
            found[setting] += follow(engine, prompt, answer, settings.get(setting))[:-1].argmax(1).tolist() == answer
    mean = {setting: statistics.mean(each) for setting, each in divergences.items()}
    row("Policy", "Whole", *(f"1/{share}" for share in SHARES))
    for name in POLICIES:
        row(name, f"0, {found[None]}", *(f"{mean[name, share]:.3f}, {found[name, share]}" for share in SHARES))
    if chart:
        draw(chart, {"KL divergence from the full cache, nats": mean, f"Pass keys found, of {TRIALS}": found})


def draw(path: str, panels: dict[str, dict]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, all_axes = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for axes, (title, results) in zip(all_axes, panels.items(), strict=True):
        for name, marker in zip(POLICIES, "osv", strict=True):
            axes.plot([f"1/{share}" for share in SHARES], [results[name, s] for s in SHARES], marker=marker, label=name)
        axes.set(title=title, xlabel="Share of the cache that is kept")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    run_named(formats, eviction)
