"""hal.hf end to end, on SmolLM2 unless stated.

python -m benchmarks.engine [MEASURE [DTYPE]]
"""

import copy
import functools
import itertools
import random
from typing import Any

import torch
import transformers

import hal
import hal.hf
from benchmarks.timing import run_named, seconds, show_speed, show_time, take_turns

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
        "`hal.hf.generate`, 16 prompts of 100 to 900 tokens": lambda: hal.hf.generate(
            model, prompts, max_new_tokens=32
        ),
        "transformers' `generate`": lambda: model.generate(padded, config, attention_mask=padded.ne(0).long()),
        "`generate_batch`": continuous,
    }
    turns = {name: [] for name in calls}
    for _, name in itertools.product(range(3), calls):
        turns[name].append(seconds(calls[name]))
    show_speed(turns)


def against_sdpa(dtype: str, prompt: list[int], new: int, turns: int) -> None:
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

    ours = f"transformers, {len(prompt):,} + {new} tokens", "The same with `PagedCache`"
    ways = {"`sdpa`": ("sdpa", False), ours[0]: ("kv_hal", False), ours[1]: ("kv_hal", True)}
    for way in ways.values():
        generate(*way, length=32, new=2)
    times = {name: [] for name in ways}
    for _ in range(turns):
        for name in random.sample(list(ways), len(ways)):  # so that none always pays for what another left behind
            times[name].append(seconds(lambda name=name: generate(*ways[name])))
    for name in ours:
        show_speed(times, name, "`sdpa`")


def long(dtype: str = "bfloat16") -> None:
    against_sdpa(dtype, tokens(4096), 64, turns=3)


def chat_prompt() -> list[int]:
    turn = [{"role": "user", "content": "Name three planets, and say what each is made of."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]


def chat(dtype: str = "bfloat16") -> None:
    against_sdpa(dtype, chat_prompt(), 16, turns=15)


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
    for (title, times), name in itertools.product((("prefill", prefills), ("decode", decodes)), list(caches)[1:]):
        show_speed({f"The chat request's {title}, {name}": times[name], "`sdpa`": times["sdpa"]})


def prefix() -> None:
    engine, shared = hal.hf.Engine(load("float32")), []

    def miss() -> None:
        shared[:] = tokens(2000)
        engine.generate([shared + tokens(8)], 1)

    calls = {
        "a miss": miss,
        "The first token after 2,000 cached ones": lambda: engine.generate([shared + tokens(8)], 1),
    }
    show_speed(take_turns(calls, 3), *reversed(calls))


def identity(dtype: str = "bfloat16") -> None:
    model, prompt = load(dtype), chat_prompt()
    checking, frozen = (hal.hf.Engine(model, memory="256MiB", frozen=each) for each in (False, True))
    frozen.cache.add("a", prompt)
    frozen.forward({"a": prompt})

    def check() -> None:
        checking.cache.add("a", [1])
        checking.cache.free("a")

    calls = {"An `Engine`'s check of SmolLM2": check, "a decode step": lambda: frozen.forward({"a": [5]})}
    show_time(take_turns(calls, 31))
    for name, run in (("generate", hal.hf.Engine.generate), ("stream", hal.hf.Engine.stream)):
        calls = {
            f"32 tokens from `Engine.{name}`": lambda run=run: list(run(checking, [prompt], 32)),
            "`frozen=True`": lambda run=run: list(run(frozen, [prompt], 32)),
        }
        show_time(take_turns(calls, 3))


def hybrid() -> None:
    """A small random Qwen3.5: its second turn, and its bookkeeping at two lengths."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
    recurrent = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    config = transformers.Qwen3_5TextConfig(vocab_size=40000, num_hidden_layers=8, head_dim=64, **sizes, **recurrent)
    model = transformers.AutoModelForCausalLM.from_config(config)
    hitting, missing = (hal.hf.Engine(model, memory="1GiB", prefix_caching=each) for each in (True, False))
    turns = {"The same in a hybrid model's second turn": [], "a miss": []}
    for _ in range(5):
        first = tokens(2000)
        second = first + hitting.generate([first], 8, eos_token_id=[])[0] + tokens(20)
        for name, engine in zip(turns, (hitting, missing), strict=True):
            turns[name].append(seconds(lambda engine=engine, second=second: engine.generate([second], 1)))
    show_speed(turns)

    cache = hitting.cache

    def bookkeeping(request: int, count: int = 1) -> None:
        with cache.step({request: [1] * count}) as step:
            for layer in range(config.layer_types.count("linear_attention")):
                step.set_state(layer, request, step.get_state(layer, request))

    lengths = {"That model's bookkeeping at 100,000 tokens": 100_000, "at 1,000": 1000}
    for length in lengths.values():
        cache.add(length, [1], salt=str(length))
        bookkeeping(length, length)
    show_time(take_turns({name: functools.partial(bookkeeping, each) for name, each in lengths.items()}, repeats=16))


def eviction(length: int = 1024, share: int = 8, count: int = 12, new: int = 128) -> None:
    """Its gain when memory is the limit: the pool has room for three whole requests."""
    model, prompts = load("float32"), [tokens(length) for _ in range(count)]
    layers = hal.hf.Engine(model, memory="16MiB").cache.layers
    options = {"max_new_tokens": new, "memory": 3 * (length + new) * sum(x.key[0].nbytes * 2 for x in layers) // 16}
    budgets = {f"SmolLM2, {count} requests of {length:,} + {new} tokens": length // share, "no eviction": None}
    run = functools.partial(hal.hf.generate, model, prompts, **options)
    show_speed({name: [seconds(functools.partial(run, evict_to_tokens=each))] for name, each in budgets.items()})


if __name__ == "__main__":
    random.seed(0)
    run_named(batch, long, chat, steps, prefix, identity, hybrid, eviction)
