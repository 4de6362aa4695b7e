"""A stand-in model whose keys depend on every earlier token, so that reading another's data always shows."""

import zlib

import torch

import hal


def layer(heads=2, dim=8, block=4, window=None, dtype="float32", group=2, attention=None, **cache):
    spec = hal.CacheSpec(num_kv_heads=heads, head_dim=dim, block_size=block, dtype=dtype, **cache)
    return spec, hal.AttentionSpec(num_heads=heads * group, window=window, **attention or {})


def mla(dtype="float32", **cache):
    spec = hal.CacheSpec.mla(latent_dim=8, rope_dim=8, block_size=4, dtype=dtype, **cache)
    return spec, hal.AttentionSpec(num_heads=2, scale=0.3)


def pool(layers, blocks, backend="cpu", **options):
    """A cache of exactly `blocks` of its own blocks."""
    fields = {name: options[name] for name in ("token_fields", "states") if name in options}
    smallest = hal.KVCache(layers, hal.KVCache.memory_for(layers, [1], **fields), backend, **fields).stats()
    memory = smallest.nbytes + (blocks - smallest.num_blocks) * smallest.block_bytes
    return hal.KVCache(layers, memory, backend, **options)


def tensors(pair, index, tokens, identity=""):
    """Layer `index`'s q, key and value for all of `tokens`. A compressed layer keeps each group's last."""
    spec, attention = pair
    state, seeds = zlib.crc32(f"{index} {identity}".encode()), []
    for token in tokens:
        state = zlib.crc32(str(token).encode(), state)
        seeds.append(state)
    seeds = torch.tensor(seeds, dtype=torch.float64)[:, None, None]

    def noise(heads, dim, offset):
        return torch.sin(seeds * (torch.arange(heads * dim).view(heads, dim) * 0.618 + offset) % 1000).float()

    q, key = noise(attention.num_heads, spec.head_dim, 0.11) * 3, noise(spec.num_kv_heads, spec.head_dim, 0.23)
    value = None if spec.latent_dim else noise(spec.num_kv_heads, spec.value_dim, 0.37)
    dtype = torch.float32 if spec.scale_kind or spec.formats["key"].quantised else spec.storage_dtype
    key, value = (None if x is None else x[spec.tokens_per_entry - 1 :: spec.tokens_per_entry] for x in (key, value))
    return tuple(None if each is None else each.to(dtype) for each in (q, key, value))


def dense(pair, q, key, value, kept=None, length=None):
    """The last len(q) tokens' output and probabilities. kept: bool [kv_heads, entries].

    length: the number of tokens, if there is not a key for each.
    """
    spec, attention = pair
    group = attention.num_heads // spec.num_kv_heads
    value = key[..., : spec.latent_dim] if value is None else value
    key, value = (each.double().repeat_interleave(group, 1) for each in (key, value))
    logits = torch.einsum("qhd,khd->hqk", q.double(), key) * (attention.scale or spec.head_dim**-0.5)
    length, ratio = length or len(key), spec.tokens_per_entry
    distance = torch.arange(length - len(q), length)[:, None] - (torch.arange(len(key)) * ratio + ratio - 1)
    visible = (distance >= 0) & (distance < (attention.window or length))
    if attention.chunk is not None:
        chunks = torch.arange(len(key)) // attention.chunk
        visible = visible & (chunks[-len(q) :, None] == chunks)
    if kept is not None:
        visible = visible & kept.repeat_interleave(group, 0)[:, None]
    weights = logits.masked_fill(~visible, -torch.inf).softmax(-1)
    weights = weights.where(visible.any(-1, keepdim=True), 0)
    return torch.einsum("hqk,khd->qhd", weights, value).float(), weights


def attend(cache, step, layers, histories, identities=None, only=None):
    """Runs an open step. histories: each request's tokens, the step's included. Returns each layer's output."""
    outs = []
    for index, pair in enumerate(layers):
        if only is None or index in only:
            parts = [tensors(pair, index, histories[r], (identities or {}).get(r, "")) for r in step.requests]
            starts = [len(histories[r]) - n for r, n in zip(step.requests, step.q_lens, strict=True)]
            q, key, value = (
                None if own[0] is None else torch.cat([t[start // r :] for t, start in zip(own, starts, strict=True)])
                for own, r in zip(zip(*parts, strict=True), (1, *[pair[0].tokens_per_entry] * 2), strict=True)
            )
            moved = (None if each is None else each.to(cache.backend.device) for each in (q, key, value))
            outs.append(step.attend(index, *moved).cpu())
    return outs


def run(cache, layers, request, tokens, chunk=None):
    """Brings the request up to all of `tokens`, and returns the last step's outputs."""
    tokens = list(tokens)
    if request not in cache:
        cache.add(request, tokens)
    while (start := cache.length(request)) < len(tokens):
        end = min(len(tokens), start + (chunk or len(tokens)))
        with cache.step({request: tokens[start:end]}) as step:
            outs = attend(cache, step, layers, {request: tokens[:end]})
    return outs


def fill(cache, batch):
    """Runs a step that writes ones, for tests of which blocks are kept."""
    with cache.step(batch) as step:
        for index, slots in enumerate(step.slots):
            spec = cache.layers[index].spec
            cache.set_kv_buffer(index, slots, *torch.ones(2, len(slots), spec.num_kv_heads, spec.head_dim))


def check_next_token(cache, layers, request, tokens):
    """Decodes the last of `tokens`, and compares every layer with dense attention."""
    for index, out in enumerate(run(cache, layers, request, tokens)):
        q, key, value = tensors(layers[index], index, tokens)
        wanted = dense(layers[index], q[-1:], key, value, length=len(tokens))[0]
        torch.testing.assert_close(out[-1:], wanted, atol=1e-4, rtol=1e-4)


def first_needed(pair, length):
    """The first token that a query at position `length` sees."""
    window, chunk = pair[1].window, pair[1].chunk
    return max(0, length + 1 - window if window else 0, length - length % chunk if chunk else 0)


STATES = [
    [hal.Field("conv", torch.bfloat16, (3, 5), per="sequence"), hal.Field("ssm", torch.float32, (90,), per="sequence")],
    [hal.Field("ssm", torch.float32, (7, 9), per="sequence")],
]


def state(index, tokens, identity=""):
    """Recurrent layer `index`'s state after `tokens`."""
    seed = zlib.crc32(repr((index, list(tokens), identity)).encode())
    noise = torch.Generator().manual_seed(seed)
    return {f.name: (torch.randn(f.shape, generator=noise) * bool(tokens)).to(f.dtype) for f in STATES[index]}


def recur(step, histories, identities=None):
    """Checks the state that each request starts from, and gives every state that the pool asks for."""
    for request, count in zip(step.requests, step.q_lens, strict=True):
        tokens, identity = list(histories[request]), (identities or {}).get(request, "")
        start = len(tokens) - count
        for index in range(len(STATES)):
            torch.testing.assert_close(step.get_state(index, request), state(index, tokens[:start], identity))
            for stop in step.state_stops(request):
                step.set_state(index, request, state(index, tokens[: start + stop], identity), stop)


def stored(cache, request, index):
    """The keys [kv_heads, entries, dim] that the request holds in a layer, and which are real [kv_heads, entries]."""
    slots = cache.slots(request, index)
    keys = cache.backend.read(cache.layers[index], slots, dtype=torch.float32)[0].transpose(0, 1).cpu()
    return keys, (slots.T if slots.ndim == 2 else slots[None]).cpu().expand(keys.shape[:2]) >= 0


def kept_tokens(cache, request, index, key, tolerance=1e-6):
    """Which of `key` [tokens, kv_heads, dim] each head holds, found by value. It must hold nothing else."""
    keys, real = stored(cache, request, index)
    kept = torch.zeros(key.shape[1], len(key), dtype=torch.bool)
    for head in range(key.shape[1] if len(key) else 0):
        errors, tokens = (keys[head][real[head]][:, None] - key[:, head].float()).abs().amax(-1).min(1)
        assert (errors <= tolerance).all(), "an entry is not one of this sequence's keys"
        kept[head, tokens] = True
    assert kept.sum() == real.sum(), "a key is held twice"
    return kept
