"""What eviction to 1/8 gains and costs, on four layers of Llama-3-8B's geometry with random keys.

python -m benchmarks.eviction [MEASURE]
"""

import itertools

import torch

import hal
from benchmarks.timing import note, row, run_named, show_speed, show_time, take_turns

TOKENS, SEQS, NUM_LAYERS = 4096, 8, 4
POLICY = hal.Eviction(TOKENS // 8)
torch.manual_seed(0)
# Heads differ in how sharply they attend, so that their budgets come out unequal.
Q = (torch.randn(TOKENS, 32, 128) * torch.linspace(1, 3, 32)[:, None]).bfloat16()
KEY, VALUE = torch.randn(2, TOKENS, 8, 128).bfloat16()


def pool(per_head: bool, seqs: int) -> hal.KVCache:
    spec = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16", per_head=per_head)
    layers = [(spec, hal.AttentionSpec(num_heads=32))] * NUM_LAYERS
    return hal.KVCache(layers, hal.KVCache.memory_for(layers, [TOKENS + 1] * seqs), "cpu")


def attend(step: hal.CacheStep, tokens: slice) -> None:
    for layer in range(NUM_LAYERS):
        step.attend(layer, Q[tokens], KEY[tokens], VALUE[tokens])


def admit(cache: hal.KVCache, request: int, policy: hal.Eviction | None) -> None:
    """A prompt, of which only the queries that score are attended."""
    cache.add(request, range(TOKENS), salt=str(request), eviction=policy)
    body = TOKENS - POLICY.queries
    with cache.step({request: body}) as step:
        for layer in range(NUM_LAYERS):
            cache.set_kv_buffer(layer, step.slots[layer], KEY[:body], VALUE[:body])
    with cache.step({request: POLICY.queries}) as step:
        attend(step, slice(body, None))


def decode() -> None:
    def stepper(per_head: bool, policy: hal.Eviction | None):
        cache = pool(per_head, SEQS)
        for request in range(SEQS):
            admit(cache, request, policy)
        if policy:
            lengths = torch.cat([(cache.slots(0, layer) >= 0).sum(0) for layer in range(NUM_LAYERS)])
            note(f"After eviction, heads hold from {lengths.min()} to {lengths.max()} entries")

        step = cache.step(dict.fromkeys(range(SEQS), 1))
        return lambda: attend(step, slice(SEQS))

    evicted, per_head, plain = "Decode after eviction, writes included", "Per-head paging alone", "ordinary paging"
    calls = {plain: stepper(False, None), per_head: stepper(True, None), evicted: stepper(True, POLICY)}
    turns = take_turns(calls, turns=25)
    show_speed(turns, evicted, plain)
    show_time(turns, per_head, plain)


def capacity() -> None:
    """Each sequence also gets room to decode, and each prompt must fit whole before it is compressed."""
    counts = []
    for policy in (None, POLICY):
        cache = pool(policy is not None, SEQS)
        for request in itertools.count():
            try:
                admit(cache, request, policy)
                with cache.step({request: 1}) as step:
                    attend(step, slice(1))
            except hal.OutOfBlocksError:
                counts.append(request)
                break
    row("Sequences that fit in one pool", "no eviction", f"{counts[1]} against {counts[0]}")


def cost() -> None:
    """The prefill is attention and writes alone. A model's other work would make the share smaller."""
    caches, requests = {None: pool(False, 2), POLICY: pool(True, 2)}, itertools.count()

    def prefill(policy: hal.Eviction | None) -> None:
        cache, request = caches[policy], next(requests)
        cache.add(request, range(TOKENS), salt=str(request), eviction=policy)
        with cache.step({request: TOKENS}) as step:
            attend(step, slice(None))
        cache.free(request)

    calls = {
        "A prefill's attention that scores and evicts": lambda: prefill(POLICY),
        "no eviction": lambda: prefill(None),
    }
    show_time(take_turns(calls, turns=5))


if __name__ == "__main__":
    run_named(decode, capacity, cost)
