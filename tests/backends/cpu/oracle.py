"""Attention in float64, a token at a time, written from the contract. A NaN reaches only the queries that see it."""

import numpy as np
import torch

from tests.backends.cpu.batches import REFERENCE


def biases(batch, seq, kv_head, token):
    """What the rules add to the logits [group, keys] of a token of the batch. -inf hides."""
    attention, options = batch.attention, batch.options
    group = attention.num_heads // batch.spec.num_kv_heads
    heads = slice(kv_head * group, (kv_head + 1) * group)
    keys = np.arange(len(batch.slots(seq, kv_head)))
    position = len(keys) - int(batch.meta.q_lens[: seq + 1].sum()) + token
    seen = keys <= position if attention.causal else keys >= 0
    if attention.window:
        seen &= keys > position - attention.window
    if attention.chunk:
        seen &= keys // attention.chunk == position // attention.chunk
    if attention.key_ranges:
        begin, end = batch.meta.key_ranges[token].tolist()
        seen &= (begin <= keys) & (keys < end)
    if attention.top_k:
        seen &= np.isin(keys, options["indices"][token].expand(batch.spec.num_kv_heads, -1)[kv_head].numpy())
    bias = np.tile(np.where(seen, 0.0, -np.inf), (group, 1))
    if attention.alibi:
        bias -= options["alibi_slopes"].numpy()[heads, None].astype(float) * abs(position - keys)
    if attention.mask and len(keys):
        lines = options["mask"][token].expand(attention.num_heads, -1).numpy()[heads, -len(keys) :]
        bias[:, -lines.shape[1] :] += np.where(lines, 0.0, -np.inf) if lines.dtype == bool else lines
    return bias


@np.errstate(invalid="ignore")
def attend(batch):
    """The output [tokens, heads, value_dim], the LSE [tokens, heads] and the key scores [seqs, kv_heads, longest]."""
    spec, attention, q = batch.spec, batch.attention, batch.q.double().numpy()
    group, q_lens = attention.num_heads // spec.num_kv_heads, batch.meta.q_lens.tolist()
    scale = attention.scale or spec.head_dim**-0.5
    sinks = batch.options["sinks"].double().numpy() if attention.sinks else np.full(attention.num_heads, -np.inf)
    out, lse = np.zeros((*q.shape[:2], spec.value_dim)), np.empty(q.shape[:2])
    scores = np.zeros((len(q_lens), spec.num_kv_heads, int(batch.meta.kv_lens.max())))
    for seq, kv_head in np.ndindex(scores.shape[:2]):
        keys, values = rows(batch, seq, kv_head)
        heads = slice(kv_head * group, (kv_head + 1) * group)
        spoilt, values = np.isnan(values), np.nan_to_num(values)
        for token in range(sum(q_lens[:seq]), sum(q_lens[: seq + 1])):
            bias, logits = biases(batch, seq, kv_head, token), q[token, heads] @ keys.T * scale
            if attention.softcap:
                logits = attention.softcap * np.tanh(logits / attention.softcap)
            seen = bias != -np.inf
            logits = np.where(seen, logits + bias, -np.inf)
            lse[token, heads] = np.logaddexp(sinks[heads], torch.from_numpy(logits).logsumexp(1).numpy())
            weights = np.where(seen, np.exp(logits - lse[token, heads, None]), 0)
            out[token, heads] = np.where(seen @ spoilt if spoilt.any() else False, np.nan, weights @ values)
            scores[seq, kv_head, : len(keys)] += (weights**2).sum(0)
    return tuple(map(torch.from_numpy, (out, lse, scores)))


def rows(batch, seq, kv_head):
    spec, slots = batch.spec, batch.slots(seq, kv_head)
    slots = slots[:, None].expand(-1, spec.num_kv_heads) if spec.per_head else slots
    keys, values = REFERENCE.read(batch.layer, slots, dtype=torch.float64)
    values = keys[..., : spec.value_dim] if values is None else values
    return keys[:, kv_head].numpy(), values[:, kv_head].numpy()
