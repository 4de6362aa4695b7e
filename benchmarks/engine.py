"""hal.hf end to end, on SmolLM2 unless stated.

python benchmarks/engine.py batch [DTYPE]   # against transformers' generate and generate_batch
python benchmarks/engine.py long [DTYPE]    # generate with attn_implementation="kv_hal" against "sdpa": 4,096 tokens
python benchmarks/engine.py chat [DTYPE]    # the same for one short chat request
python benchmarks/engine.py steps [DTYPE]   # that request's forward passes, in turns, which shows smaller differences
python benchmarks/engine.py prefix          # time to the first token, with and without a prefix hit
python benchmarks/engine.py identity [DTYPE]  # checking the model, against a decode step
python benchmarks/engine.py hybrid          # a random Qwen3.5: its second turn, and its bookkeeping at two lengths
python benchmarks/engine.py eviction        # compression's cost, and its gain when memory is the limit
"""

import copy
import functools
import itertools
import random
import sys
from typing import Any

import torch
import transformers
from timing import ratio, seconds, show, take_turns

import hal
import hal.hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(dtype: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.generation_config.eos_token_id = None  # so that every contender makes as many tokens
    return model


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 40000), k=count)


def batch(dtype: str = "bfloat16") -> None:
    model, prompts = load(dtype), [tokens(100 + 800 * index // 15) for index in range(16)]
    padded = torch.tensor([[0] * (900 - len(prompt)) + prompt for prompt in prompts])
    config = transformers.GenerationConfig(max_new_tokens=32, do_sample=False, pad_token_id=0, eos_token_id=-1)

    def continuous() -> None:
        sizes = transformers.ContinuousBatchingConfig(num_blocks=64, page_size=256, max_batch_tokens=512)
        results = model.generate_batch(prompts, config, sizes, progress_bar=False)
        assert [len(result.generated_tokens) for result in results.values()] == [32] * 16

    calls = {
        "kv-hal": lambda: hal.hf.generate(model, prompts, max_new_tokens=32),
        "generate": lambda: model.generate(padded, config, attention_mask=padded.ne(0).long()),
        "generate_batch": continuous,
    }
    turns = {name: [] for name in calls}
    for _, name in itertools.product(range(3), calls):
        turns[name].append(seconds(calls[name]))
    for peer in ("generate", "generate_batch"):
        show(turns, f"16 prompts, {dtype}", peer, "kv-hal")


def against_sdpa(title: str, dtype: str, prompt: list[int], new: int, turns: int) -> None:
    model, ids = load(dtype), torch.tensor([prompt])
    cache = hal.hf.PagedCache(model, memory="1GiB")

    def generate(implementation: str, paged: bool = False, length: int = len(prompt), new: int = new) -> None:
        model.set_attn_implementation(implementation)
        cache.reset()
        part = ids[:, :length]
        model.generate(
            part,
            attention_mask=torch.ones_like(part),
            max_new_tokens=new,
            do_sample=False,
            cache=cache if paged else None,
        )

    ways = {"sdpa": ("sdpa", False), "kv_hal": ("kv_hal", False), "PagedCache": ("kv_hal", True)}
    for way in ways.values():
        generate(*way, length=32, new=2)
    times = {name: [] for name in ways}
    for _ in range(turns):
        for name in random.sample(list(ways), len(ways)):  # so that none always pays for what another left behind
            times[name].append(seconds(lambda name=name: generate(*ways[name])))
    for name in ("kv_hal", "PagedCache"):
        show(times, f"{title}, {new} new, {dtype}", "sdpa", name)


def long(dtype: str = "bfloat16") -> None:
    against_sdpa("A prompt of 4,096 tokens", dtype, tokens(4096), 64, turns=2)


def chat_prompt() -> list[int]:
    turn = [{"role": "user", "content": "Name three planets, and say what each is made of."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]


def chat(dtype: str = "bfloat16") -> None:
    prompt = chat_prompt()
    against_sdpa(f"A chat request of {len(prompt)} tokens", dtype, prompt, 16, turns=15)


@torch.no_grad()
def steps(dtype: str = "bfloat16") -> None:
    """A machine drifts by more within a request than the contenders differ, so here they take turns at every step."""
    model, prompt = load(dtype), chat_prompt()
    caches = {name: transformers.DynamicCache(config=model.config) for name in ("sdpa", "kv_hal")}
    caches["PagedCache"] = hal.hf.PagedCache(model, memory="1GiB")
    prefills, decodes = ({name: [] for name in caches} for _ in range(2))
    for _ in range(10):
        current = copy.deepcopy(caches)
        for step, ids in enumerate([prompt, *([token] for token in tokens(15))]):
            inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(prompt) + step).long()}
            for name in random.sample(list(caches), len(caches)):
                model.set_attn_implementation("sdpa" if name == "sdpa" else "kv_hal")
                forward = functools.partial(model, **inputs, cache=current[name], logits_to_keep=1)
                (decodes if step else prefills)[name].append(seconds(forward))
    for name in ("kv_hal", "PagedCache"):
        show(prefills, f"The chat request's prefill, {dtype}", "sdpa", name)
        show(decodes, f"Each of its decode steps, {dtype}", "sdpa", name)


def prefix() -> None:
    engine, shared = hal.hf.Engine(load("float32")), []

    def miss() -> None:
        shared[:] = tokens(2000)
        engine.generate([shared + tokens(8)], 1)

    calls = {"first request": miss, "second": lambda: engine.generate([shared + tokens(8)], 1)}
    show(take_turns(calls, 3), "A prefix of 2,000 tokens", *calls)


def identity(dtype: str = "bfloat16") -> None:
    model, prompt = load(dtype), chat_prompt()
    checking, frozen = (hal.hf.Engine(model, memory="256MiB", frozen=each) for each in (False, True))
    frozen.cache.add("a", prompt)
    frozen.forward({"a": prompt})

    def check() -> None:
        checking.cache.add("a", [1])
        checking.cache.free("a")

    calls = {"checking the model": check, "a decode step": lambda: frozen.forward({"a": [5]})}
    show(take_turns(calls, 31), f"The model's identity, {dtype}", *calls)
    for name, run in (("generate", hal.hf.Engine.generate), ("stream", hal.hf.Engine.stream)):
        calls = {
            "checked": lambda run=run: list(run(checking, [prompt], 32)),
            "frozen": lambda run=run: list(run(frozen, [prompt], 32)),
        }
        show(take_turns(calls, 3), f"32 tokens from {name}, {dtype}", *calls)


def hybrid() -> None:
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
    recurrent = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    config = transformers.Qwen3_5TextConfig(vocab_size=40000, num_hidden_layers=8, head_dim=64, **sizes, **recurrent)
    model = transformers.AutoModelForCausalLM.from_config(config)
    hitting, missing = (hal.hf.Engine(model, memory="1GiB", prefix_caching=each) for each in (True, False))
    turns = {"without the hit": [], "with it": []}
    for _ in range(5):
        first = tokens(2000)
        second = first + hitting.generate([first], 8, eos_token_id=[])[0] + tokens(20)
        for name, engine in zip(turns, (missing, hitting), strict=True):
            turns[name].append(seconds(lambda engine=engine, second=second: engine.generate([second], 1)))
    show(turns, "The first token of a second turn, after 2,000 tokens", *turns)

    cache = hitting.cache

    def bookkeeping(request: int, count: int = 1) -> None:
        with cache.step({request: [1] * count}) as step:
            for layer in range(config.layer_types.count("linear_attention")):
                step.set_state(layer, request, step.get_state(layer, request))

    lengths = 100_000, 1000
    for length in lengths:
        cache.add(length, [1], salt=str(length))
        bookkeeping(length, length)
    calls = {f"at {length:,} tokens": lambda length=length: bookkeeping(length) for length in lengths}
    show(take_turns(calls, repeats=16), "A decode step's bookkeeping, its state's copies included", *calls)


def eviction(length: int = 1024, share: int = 8) -> None:
    model = load("float32")
    whole, evicting = (hal.hf.Engine(model, evict_to_tokens=budget) for budget in (None, length // share))
    calls = {
        "evicting": lambda: evicting.generate([tokens(length)], 1),
        "plain": lambda: whole.generate([tokens(length)], 1),
    }
    print(f"Scoring and compressing add {ratio(take_turns(calls, 7), *calls) - 1:.1%} to a prefill of {length} tokens")

    count, new = 12, 128
    token_bytes = sum(layer.key[0].nbytes * 2 for layer in whole.cache.layers) // 16
    options = {"max_new_tokens": new, "memory": 3 * (length + new) * token_bytes}
    prompts = [tokens(length) for _ in range(count)]
    turns = {
        name: [seconds(lambda budget=budget: hal.hf.generate(model, prompts, evict_to_tokens=budget, **options))]
        for name, budget in (("plain", None), ("evicting", length // share))
    }
    show(turns, f"{count} prompts, {new} new tokens each, room for 3 whole ones", "plain", "evicting")


if __name__ == "__main__":
    random.seed(0)
    if len(sys.argv) < 2 or sys.argv[1] not in (
        "batch",
        "long",
        "chat",
        "steps",
        "prefix",
        "identity",
        "hybrid",
        "eviction",
    ):
        sys.exit(__doc__)
    globals()[sys.argv[1]](*sys.argv[2:3])
