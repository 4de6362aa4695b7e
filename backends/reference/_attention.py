"""Attention as the contract words it, one sequence and KV head at a time."""

import math

import torch

import hal
from hal_backends.reference._rows import gather

_QUERY_CHUNK = 128  # bounds the logits that are held at once


class ReferencePlan(hal.BasePlan):
    def attend(self, call: hal.AttentionCall) -> None:
        with torch.inference_mode(), torch.autocast(call.q.device.type, enabled=False):
            start = 0
            for seq, q_len in enumerate(self.step.q_lens.tolist()):
                for head in range(self.spec.num_kv_heads if q_len else 0):
                    self._attend_head(call, seq, head, start, q_len)
                start += q_len

    def _attend_head(self, call: hal.AttentionCall, seq: int, head: int, start: int, q_len: int) -> None:
        spec, layer, device = self.spec, call.layer, call.q.device
        row = seq, head if spec.per_head else 0
        kv_len, window = int(self.step.kv_lens[row]), self.attention.window
        first = 0 if window is None else max(0, kv_len - q_len - window + 1)
        positions = torch.arange(first, kv_len, device=device)
        listed = int(self.step.table_starts[row]) + positions // spec.block_size
        blocks = self.step.block_ids[listed.to(self.step.block_ids.device)].to(device).long()
        where = blocks * spec.block_size + positions % spec.block_size, torch.full_like(positions, head)
        keys = gather(layer, layer.key, layer.k_scale, *where).float()
        values = keys[:, : spec.value_dim] if layer.value is None else gather(layer, layer.value, layer.v_scale, *where)
        group = self.attention.num_heads // spec.num_kv_heads
        heads = slice(head * group, (head + 1) * group)
        for offset in range(0, q_len, _QUERY_CHUNK):
            count = min(_QUERY_CHUNK, q_len - offset)
            tokens = slice(start + offset, start + offset + count)
            distance = torch.arange(count, device=device)[:, None] + (kv_len - q_len + offset) - positions
            weights, lse = self._weights(call, call.q[tokens, heads].float() @ keys.T, distance[:, None], heads)
            call.out[tokens, heads] = weights @ values.float()
            if call.lse is not None:
                call.lse[tokens, heads] = lse
            if call.scores is not None:
                chosen = weights if call.score_queries is None else weights[call.score_queries[tokens]]
                call.scores[seq, head, first:kv_len] += chosen.square().sum((0, 1))

    def _weights(
        self, call: hal.AttentionCall, dots: torch.Tensor, distance: torch.Tensor, heads: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Probabilities [queries, group, keys] and LSE [queries, group]. distance: [queries, 1, keys]."""
        attention = self.attention
        logits = dots * self.scale
        if attention.softcap is not None:
            logits = attention.softcap * torch.tanh(logits / attention.softcap)
        if call.alibi_slopes is not None:
            logits = logits - call.alibi_slopes[heads, None] * distance.abs()
        if attention.causal:
            logits = logits.masked_fill(distance < 0, -math.inf)
        if attention.window is not None:
            logits = logits.masked_fill(distance >= attention.window, -math.inf)
        sink = logits.new_full((*logits.shape[:2], 1), -math.inf)
        if call.sinks is not None:
            sink[:] = call.sinks[heads, None]
        logits = torch.cat([logits, sink], dim=-1)
        lse = logits.logsumexp(-1)
        return logits.softmax(-1)[..., :-1].masked_fill(lse[..., None] == -math.inf, 0.0), lse
