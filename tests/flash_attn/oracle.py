"""FlashAttention's documented results in dense float64, and seeded random calls that are compared with them."""

import itertools
import math
import random

import torch

from hal.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

ROUNDING = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def attend(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """q: [queries, heads, dim]. k, v: for each KV head, [keys, dim]. Gives the output, and the LSE [heads, queries]."""
    outs, lses, (left, right) = [], [], map(int, window_size)
    for head in range(q.shape[1]):
        keys, values = (x[head * len(k) // q.shape[1]].double() for x in (k, v))
        logits = q[:, head].double() @ keys.T * (q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale)
        if softcap > 0:
            logits = softcap * torch.tanh(logits / softcap)
        ahead = torch.arange(len(keys)) - (torch.arange(len(q))[:, None] + len(keys) - len(q))
        if alibi_slopes is not None:
            logits -= alibi_slopes[head].double() * ahead.abs()
        hidden = (causal & (ahead > 0)) | ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
        logits[hidden], blind = -math.inf, hidden.all(1)
        outs.append(logits.softmax(1).masked_fill(blind[:, None], 0) @ values)
        lses.append(logits.logsumexp(1).masked_fill(blind, math.inf))
    return torch.stack(outs, 1), torch.stack(lses)


def rotate(rows, cos, sin, positions, interleaved):
    """rows: [tokens, heads, dim]. Each pair of columns is a complex number, which its angle multiplies."""
    half, turned = cos.shape[1], rows.double()
    pairs = torch.arange(2 * half).view(half, 2).T if interleaved else torch.arange(2 * half).view(2, half)
    angles = torch.complex(cos.double(), sin.double())[list(positions), None]
    numbers = torch.complex(turned[..., pairs[0]], turned[..., pairs[1]]) * angles
    turned[..., pairs[0]], turned[..., pairs[1]] = numbers.real, numbers.imag
    return turned.to(rows.dtype)


def assert_close(found, expected, dtype):
    error = 4 * ROUNDING[dtype]
    torch.testing.assert_close(found.double(), expected.double(), atol=error, rtol=error, equal_nan=True)


def int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32)


class Draw:
    """One call's sizes and options. Whatever the call must not read holds NaN, or in a table a block that is none."""

    def __init__(self, seed, dtypes=tuple(ROUNDING), dims=(8, 32, 59, 64), longest=70, plain=False):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.pick, self.up_to, self.longest = self.random.choice, lambda most: self.random.randint(0, most), longest
        self.dtype, self.dim, self.seqs = self.pick(dtypes), self.pick(dims), self.pick([1, 2, 3])
        self.value_dim = self.pick([self.dim] * 5 + [16])
        self.kv_heads = self.pick([1, 2, 3])
        self.heads = self.kv_heads * self.pick([1, 2, 4])
        self.options = {"softmax_scale": self.pick([None, 0.1]), "causal": plain or self.chance(0.5)}
        self.slopes = None
        if not plain:
            sides = [self.pick([-1, 0, 1, self.up_to(longest), 2**40]) for _ in range(2)]
            self.options["window_size"] = self.pick([(-1, -1), (-1, -1), tuple(sides), torch.tensor(sides)])
            self.options["softcap"] = self.pick([0.0, 0.0, 2.0])
            self.slopes = self.pick([None, None, torch.rand(self.heads) / 3, torch.rand(self.seqs, self.heads) / 3])

    def chance(self, share):
        return self.random.random() < share

    def length(self):
        return self.pick([0, 1, *(self.up_to(self.longest) for _ in range(6))])

    def rows(self, *shape):
        """Dense, or one part of a fused projection, or with two axes swapped, or strided in its last axis."""
        form = self.pick(["dense", "dense", "fused", "swapped", "sparse"])
        if form == "fused":
            return torch.randn(*shape[:-2], 3, *shape[-2:]).to(self.dtype).unbind(-3)[1]
        if form == "swapped":
            return torch.randn(*shape[:-3], shape[-2], shape[-3], shape[-1]).to(self.dtype).transpose(-2, -3)
        return torch.randn(*shape, 1 + (form == "sparse")).to(self.dtype)[..., 0]

    def caches(self, *shape):
        """NaN keys and values: apart, or interleaved in one buffer, or with the block's axes swapped."""
        form, dims = self.pick(["dense", "dense", "interleaved", "swapped"]), (self.dim, self.value_dim)
        if form == "interleaved":
            both = torch.full((shape[0], 2, *shape[1:], max(dims)), math.nan, dtype=self.dtype)
            return [both[:, side, ..., :dim] for side, dim in enumerate(dims)]
        if form == "swapped":
            swapped = *shape[:-2], shape[-1], shape[-2]
            return [torch.full((*swapped, dim), math.nan, dtype=self.dtype).transpose(-2, -3) for dim in dims]
        return [torch.full((*shape, dim), math.nan, dtype=self.dtype) for dim in dims]

    def pages(self, lengths, per_head):
        """Caches and a table for lengths [seqs][kv_heads], and a function that gives the index of a list's keys."""
        size, lists = self.pick([1, 5, 16, 256]), self.kv_heads if per_head else 1
        width = -(-max(map(max, lengths)) // size) + self.pick([0, 2])
        blocks = self.seqs * lists * width + 1
        table = torch.randperm(blocks, dtype=torch.int32)[1:].view(self.seqs, lists, width)
        for seq, each in itertools.product(range(self.seqs), range(lists)):
            table[seq, each, -(-lengths[seq][each] // size) :] = self.pick([-1, 0, 10**6])

        def places(seq, head, first, end):
            positions = torch.arange(first, end)
            return table[seq, head % lists, positions // size].long(), positions % size, *[head] * (not per_head)

        caches = self.caches(blocks, size, *[self.kv_heads] * (not per_head))
        return caches, table if per_head else table[:, 0], places

    def fill(self, caches, place):
        for cache in caches:
            cache[place] = torch.randn(cache[place].shape).to(self.dtype)

    def compare(self, seq, q, k, v, out, lse):
        slopes = self.slopes if self.slopes is None or self.slopes.ndim == 1 else self.slopes[seq]
        expected = attend(q, k, v, **self.options, alibi_slopes=slopes)
        assert out.dtype == self.dtype
        assert not expected[0].isnan().any()
        assert_close(out, expected[0], self.dtype)
        if lse is not None:
            assert lse.dtype == torch.float32
            assert_close(lse, expected[1], self.dtype)


def check_func(draw):
    queries, keys, with_lse = draw.length(), draw.length(), draw.chance(0.5)
    q = draw.rows(draw.seqs, queries, draw.heads, draw.dim)
    k, v = (draw.rows(draw.seqs, keys, draw.kv_heads, dim) for dim in (draw.dim, draw.value_dim))
    if draw.chance(0.2):
        k = v = k[:1].expand(k.shape)
    result = flash_attn_func(q, k, v, **draw.options, alibi_slopes=draw.slopes, return_attn_probs=with_lse)
    out, lse, _ = result if with_lse else (result, [None] * draw.seqs, None)
    for seq in range(draw.seqs):
        draw.compare(seq, q[seq], k[seq].unbind(1), v[seq].unbind(1), out[seq], lse[seq])


def check_varlen(draw):
    form, heads = draw.pick(["packed", "packed", "paged", "per head"]), range(draw.kv_heads)
    by_head = form == "per head" and draw.chance(0.7)
    q_lens = [draw.length() for _ in range(draw.seqs)]
    lengths = [[draw.length() for _ in heads] if by_head else [draw.length()] * len(heads) for _ in q_lens]
    listed = sum(lengths, []) if by_head else [each[0] for each in lengths]  # noqa: RUF017
    cu_q, cu_k = (list(itertools.accumulate(x, initial=draw.pick([0, 0, 0, 2]))) for x in (q_lens, listed))
    q = draw.rows(cu_q[-1] + draw.pick([0, 0, 3]), draw.heads, draw.dim)
    if form == "packed":
        caches, table = draw.caches(cu_k[-1] + draw.pick([0, 0, 3]), draw.kv_heads), None

        def places(seq, head, first, end):
            return slice(cu_k[seq] + first, cu_k[seq] + end), head
    else:
        caches, table, places = draw.pages(lengths, form == "per head")
    where = [[places(seq, head, 0, lengths[seq][head]) for head in heads] for seq in range(draw.seqs)]
    for place in itertools.chain(*where):
        draw.fill(caches, place)

    with_lse, offsets = draw.chance(0.5), (int32(cu_q), int32(cu_k), max(q_lens), max(listed))
    result = flash_attn_varlen_func(
        q, *caches, *offsets, **draw.options, alibi_slopes=draw.slopes, return_attn_probs=with_lse, block_table=table
    )
    out, lse, _ = result if with_lse else (result, None, None)
    assert len(out) == len(q)
    assert not out[: cu_q[0]].any()
    assert not out[cu_q[-1] :].any()
    for seq, own in enumerate(itertools.starmap(slice, itertools.pairwise(cu_q))):
        k, v = ([cache[place] for place in where[seq]] for cache in caches)
        draw.compare(seq, q[own], k, v, out[own], lse[:, own] if with_lse else None)


def check_kvcache(draw):
    form, seqs, heads = draw.pick(["rows", "rows", "paged", "per head"]), draw.seqs, range(draw.kv_heads)
    queries, appends = draw.pick([0, 1, 1, 1, 1, 3, 3, 20]), draw.chance(0.6)
    new, given = draw.pick([queries, queries, 2]) * appends, {}
    if draw.chance(0.2):
        given["cache_seqlens"] = length = draw.length()
        cached = [[length for _ in heads]] * seqs
    elif form == "per head":
        cached = [[draw.length() for _ in heads] for _ in range(seqs)]
        given["cache_seqlens"] = int32(cached).view(draw.pick([(-1,), (seqs, -1)]))
    else:
        cached = [[draw.length()] * len(heads) for _ in range(seqs)]
        given["cache_seqlens"] = int32(cached)[:, 0].to(draw.pick([torch.int32, torch.int64]))
    ends, first = [[length + new for length in each] for each in cached], [0] * seqs
    if form == "rows":
        rows, spare = list(range(seqs + draw.pick([0, 2]))), draw.pick([0, 9])
        caches = draw.caches(len(rows), max(map(max, ends)) + spare, len(heads))
        if not (appends or spare) and isinstance(given["cache_seqlens"], int):
            del given["cache_seqlens"]
        if draw.chance(0.5):
            draw.random.shuffle(rows)
            given["cache_batch_idx"] = int32(rows[:seqs])
        if draw.chance(0.4):
            first = [draw.up_to(each[0]) for each in cached]
            given["cache_leftpad"] = int32(first)

        def places(seq, head, first, end):
            return rows[seq], slice(first, end), head
    else:
        caches, given["block_table"], places = draw.pages(ends, form == "per head")
    for seq, head in itertools.product(range(seqs), heads):
        draw.fill(caches, places(seq, head, first[seq], cached[seq][head]))

    q = turned_q = draw.rows(seqs, queries, draw.heads, draw.dim)
    expected = [cache.clone() for cache in caches]
    if appends:
        k, v = given["k"], given["v"] = [draw.rows(seqs, new, len(heads), dim) for dim in (draw.dim, draw.value_dim)]
        if form != "per head" and draw.chance(0.5):
            angles = torch.rand(max(map(max, ends)) + draw.pick([20, 999]), draw.pick([2, draw.dim // 2])) * 7
            tables, interleaved = [angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)], draw.chance(0.5)
            given |= {"rotary_cos": tables[0], "rotary_sin": tables[1], "rotary_interleaved": interleaved}
            spread = draw.options["causal"] or list(draw.options["window_size"]) != [-1, -1]
            turned_q, k = (
                torch.stack([rotate(x[s], *tables, cached[s][0] + steps, interleaved) for s in range(seqs)])
                for x, steps in ((q, torch.arange(queries) * spread), (k, torch.arange(new)))
            )
        for seq, head, (cache, added) in itertools.product(range(seqs), heads, zip(expected, (k, v), strict=True)):
            cache[places(seq, head, cached[seq][head], ends[seq][head])] = added[seq, :, head]

    with_lse, inputs = draw.chance(0.5), [x for x in (q, *given.values()) if torch.is_tensor(x)]
    before = [x.clone() for x in inputs]
    result = flash_attn_with_kvcache(
        q, *caches, **given, **draw.options, alibi_slopes=draw.slopes, return_softmax_lse=with_lse
    )
    out, lse = result if with_lse else (result, [None] * seqs)
    assert all(map(torch.equal, inputs, before))
    error = ROUNDING[draw.dtype] * ("rotary_cos" in given)
    torch.testing.assert_close(caches[0], expected[0], atol=error, rtol=error, equal_nan=True)
    torch.testing.assert_close(caches[1], expected[1], atol=0, rtol=0, equal_nan=True)
    for seq in range(seqs):
        k, v = ([cache[places(seq, head, first[seq], ends[seq][head])] for head in heads] for cache in expected)
        draw.compare(seq, turned_q[seq], k, v, out[seq], lse[seq])
