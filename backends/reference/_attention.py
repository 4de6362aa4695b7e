"""Attention and selection as the contract words them, one sequence and KV head at a time."""

import math
from collections.abc import Sequence

import torch

import hal
from hal_backends.reference._rows import gather

_QUERY_CHUNK = 128  # bounds the logits that are held at once
_SELECTED_AT_ONCE = 32
_KEY_TILE = 512


class ReferencePlan(hal.BasePlan):
    def attend(self, call: hal.AttentionCall) -> None:
        with torch.inference_mode(), torch.autocast(call.q.device.type, enabled=False):
            start = 0
            for seq, q_len in enumerate(self.step.q_lens.tolist()):
                for head in range(self.spec.num_kv_heads if q_len else 0):
                    self._attend_head(call, seq, head, start, q_len)
                start += q_len

    def select_keys(self, call: hal.SelectCall) -> None:
        with torch.inference_mode(), torch.autocast(call.q.device.type, enabled=False):
            call.out.fill_(-1)
            start = 0
            for seq, q_len in enumerate(self.step.q_lens.tolist()):
                if q_len:
                    self._select_for(call, seq, start, q_len)
                start += q_len

    @property
    def _early_scale(self) -> float:
        """The part of the scale that goes into the queries, so that no dot product is larger than its logit."""
        return 2.0 ** min(math.frexp(self.scale)[1] - 1, 0)

    def _followed(self, seq: int, head: int, q_len: int) -> tuple[int, int, tuple[torch.Tensor, torch.Tensor]]:
        """The first position that any query may see, the list's length, and the slots and heads of the keys between."""
        spec, device = self.spec, self.backend.device
        listing = seq, head if spec.per_head else 0
        kv_len = int(self.step.kv_lens[listing])
        first = _first_key(self.attention, max(kv_len - q_len, 0))
        positions = torch.arange(first, kv_len, device=device)
        listed = int(self.step.table_starts[listing]) + positions // spec.block_size
        blocks = self.step.block_ids[listed.to(self.step.block_ids.device)].to(device).long()
        return first, kv_len, (blocks * spec.block_size + positions % spec.block_size, torch.full_like(positions, head))

    def _select_for(self, call: hal.SelectCall, seq: int, start: int, q_len: int) -> None:
        first, kv_len, where = self._followed(seq, 0, q_len)
        positions = torch.arange(first, kv_len, device=call.q.device)
        # torch's order of additions depends on the shapes. So a key is always scored in a tile of one shape, at one
        # place in it, and gets the same bits however its prompt is split.
        keys, skipped = self.spec.unrotated(gather(call.layer, "key", *where)).float(), first % _KEY_TILE
        tiles = torch.nn.functional.pad(keys, (0, 0, skipped, _KEY_TILE - kv_len % _KEY_TILE)).split(_KEY_TILE)
        rules = hal.AttentionCall(call.q, call.layer, call.out, mask=call.mask)
        for offset in range(0, q_len, _SELECTED_AT_ONCE):
            count = min(_SELECTED_AT_ONCE, q_len - offset)
            tokens = slice(start + offset, start + offset + count)
            distance = torch.arange(count, device=keys.device)[:, None] + (kv_len - q_len + offset) - positions
            bias = self._bias(rules, tokens, slice(1), positions, distance)
            assert bias is not None
            seen = ~self._hidden(distance) & (bias[:, 0] != -math.inf)
            for row, token in enumerate(range(tokens.start, tokens.stop)):
                scores = self._key_scores(call, token, tiles)[skipped:][: len(keys)] + bias[row, 0]
                best = self._best(scores[seen[row]], positions[seen[row]])
                call.out[token, : len(best)] = best

    def _key_scores(self, call: hal.SelectCall, token: int, tiles: Sequence[torch.Tensor]) -> torch.Tensor:
        """[keys] for one query. tiles: each [keys, dim]."""
        q, weights = call.q[token].to(torch.float32, copy=True), call.weights[token]
        return torch.cat([((tile @ q.T).relu_() * weights).sum(1) for tile in tiles]) * self.scale

    def _best(self, scores: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        ranked = scores.masked_fill(scores.isnan(), -math.inf) + 0.0  # which makes -0 a 0
        return positions[ranked.argsort(descending=True, stable=True)[: self.attention.top_k]]

    def _hidden(self, distance: torch.Tensor) -> torch.Tensor:
        """Whether causality or the window hides a key that lies this far before a query."""
        return ((distance < 0) & self.attention.causal) | (distance >= (self.attention.window or 2**31))

    def _attend_head(self, call: hal.AttentionCall, seq: int, head: int, start: int, q_len: int) -> None:
        spec, layer, device = self.spec, call.layer, call.q.device
        first, kv_len, where = self._followed(seq, head, q_len)
        positions = torch.arange(first, kv_len, device=device)
        keys = spec.unrotated(gather(layer, "key", *where)).float()
        values = keys[:, : spec.value_dim] if layer.value is None else spec.unrotated(gather(layer, "value", *where))
        group = self.attention.num_heads // spec.num_kv_heads
        heads = slice(head * group, (head + 1) * group)
        for offset in range(0, q_len, _QUERY_CHUNK):
            count = min(_QUERY_CHUNK, q_len - offset)
            tokens = slice(start + offset, start + offset + count)
            distance = torch.arange(count, device=device)[:, None] + (kv_len - q_len + offset) - positions
            dots = (call.q[tokens, heads].float() * self._early_scale) @ keys.T
            bias = self._bias(call, tokens, heads, positions, distance)
            if bias is None:
                weights, lse = self._weights(call, dots, distance[:, None], heads)
                call.out[tokens, heads] = weights @ values.float()
            else:
                weights, lse = self._weights(call, dots, distance[:, None], heads, bias)
                call.out[tokens, heads] = _weighted_sum(weights, values.float())
            if call.lse is not None:
                call.lse[tokens, heads] = lse
            if call.scores is not None:
                chosen = weights if call.score_queries is None else weights[call.score_queries[tokens]]
                call.scores[seq, head, first:kv_len] += chosen.square().sum((0, 1))

    def _bias(
        self, call: hal.AttentionCall, tokens: slice, heads: slice, positions: torch.Tensor, distance: torch.Tensor
    ) -> torch.Tensor | None:
        """What chunk, key_ranges, top_k and mask add to the logits: [queries, group or 1, keys], -inf to hide.

        positions: [keys], which end at the list's last key. distance: [queries, keys].
        """
        attention, ranges = self.attention, self.step.key_ranges
        if not (attention.chunk or attention.key_ranges or attention.top_k or attention.mask):
            return None
        seen = torch.ones_like(distance, dtype=torch.bool)
        if attention.chunk is not None:
            seen &= (positions + distance) // attention.chunk == positions // attention.chunk
        if ranges is not None:
            begin, end = ranges[tokens].to(positions.device).split(1, dim=1)
            seen &= (begin <= positions) & (positions < end)
        if call.indices is not None:
            own = call.indices if call.indices.ndim == 2 else call.indices[:, heads.start // (heads.stop - heads.start)]
            seen &= torch.stack([torch.isin(positions, chosen) for chosen in own[tokens]])
        bias = _as_bias(seen[:, None])
        if call.mask is None:
            return bias
        mask = call.mask[tokens, heads] if call.mask.shape[1] > 1 else call.mask[tokens]
        # Padding on the left, or cutting if it is negative, keeps the last column on the last key.
        aligned = torch.nn.functional.pad(_as_bias(mask), (len(positions) - mask.shape[2], 0))
        return aligned.masked_fill(bias == -math.inf, -math.inf)

    def _weights(
        self,
        call: hal.AttentionCall,
        dots: torch.Tensor,
        distance: torch.Tensor,
        heads: slice,
        bias: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Probabilities [queries, group, keys] and LSE [queries, group]. distance: [queries, 1, keys]."""
        attention = self.attention
        logits = dots * (self.scale / self._early_scale)
        if attention.softcap is not None:
            logits = attention.softcap * torch.tanh(logits / attention.softcap)
        if call.alibi_slopes is not None:
            logits = logits - call.alibi_slopes[heads, None] * distance.abs()
        if bias is not None:
            logits = (logits + bias).masked_fill(bias == -math.inf, -math.inf)
        logits = logits.masked_fill(self._hidden(distance), -math.inf)
        sink = logits.new_full((*logits.shape[:2], 1), -math.inf)
        if call.sinks is not None:
            sink[:] = call.sinks[heads, None]
        logits = torch.cat([logits, sink], dim=-1)
        lse = logits.logsumexp(-1)
        return logits.softmax(-1)[..., :-1].masked_fill(lse[..., None] == -math.inf, 0.0), lse


def _first_key(attention: hal.AttentionSpec, query: int) -> int:
    """The first position that a window or a chunk lets the query at this position see."""
    in_window = 0 if attention.window is None else query - attention.window + 1
    return max(in_window, 0 if attention.chunk is None else query - query % attention.chunk)


def _as_bias(mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, 0.0, -math.inf).float() if mask.dtype is torch.bool else mask


def _weighted_sum(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`weights @ values`, in which a value that is not finite reaches only the queries that see its key."""
    finite = values.isfinite().all(-1)
    out = weights[..., finite] @ values[finite]
    for key in (~finite & (weights != 0).flatten(0, 1).any(0)).nonzero().flatten().tolist():
        weight = weights[..., key, None]
        out += torch.where(weight == 0, 0.0, weight * values[key])
    return out
