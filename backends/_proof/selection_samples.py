"""Small problems on which `select` is compared with plain torch, on the kernels' device."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import hal
from hal_backends._proof.samples import SHORT_REACH, Batch, Variant, sample_attention


class Selection(Batch):
    """An indexer's step. Every fourth query has weights of 0, so that its keys tie."""

    def _draw_options(self, keys: np.ndarray) -> dict[str, Any]:
        weights = self.uniform(len(keys), self.attention.num_heads)
        weights[1::4] = 0
        mask = super()._draw_options(keys).get("mask")
        return {"weights": weights} | ({} if mask is None else {"mask": mask[:, :1]})

    def _by_torch(self, tables: np.ndarray, kv_lens: np.ndarray, q_lens: np.ndarray) -> dict[str, torch.Tensor]:
        scores = self._q.new_full((len(self._q), int(kv_lens.max())), -math.inf, dtype=torch.float32)
        for _, tokens, dots, _, lengths in self._sequences(tables, kv_lens, q_lens):
            sums = (dots.flatten(1, 2).relu() * self._options["weights"][tokens, :, None]).sum(1, keepdim=True)
            scores[tokens, : dots.shape[-1]] = self._logits(sums, tokens, lengths[:1])[:, 0]
        return {"scores": scores}

    def _mismatch(self, plan: hal.Plan) -> str | None:
        """A chosen key must be one that torch chooses too, or one that rounding could put in its place."""
        scores, top_k = self._expected["scores"], self.attention.top_k or 0
        ranked, order = torch.nn.functional.pad(scores, (0, top_k), value=-math.inf).sort(descending=True, stable=True)
        expected = order.masked_fill(ranked == -math.inf, -1)[:, :top_k]
        actual = plan.select(self._q, self.layer, **self._options).long()
        ordered = actual.sort().values
        wrong = ((actual < 0) != (expected < 0)) | (actual < -1) | (actual >= scores.shape[1])
        wrong[:, 1:] |= (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        room = 8 * self._rounding * self._options["weights"].norm(dim=1, keepdim=True)
        chosen = scores.gather(1, actual.clamp(0, scores.shape[1] - 1)).where(actual >= 0, -math.inf)
        wrong |= chosen.sort(descending=True).values < ranked[:, :top_k] - room
        wrong |= (room == 0) & (ordered != expected.sort().values)
        if count := int(wrong.any(1).sum()):
            return f"Its choice of keys in {self.name} differs from plain torch for {count} of {len(wrong)} queries."
        return None


def selections(
    device: torch.device, spec: hal.CacheSpec, attention: hal.AttentionSpec, variant: Variant, split_keys: int
) -> Iterator[Selection]:
    """split_keys: how many keys a program scores at least. One that chooses takes eight times as many at once."""
    spec = dataclasses.replace(spec, layout=variant.layout)
    for name, reach, top_k, lengths in (
        ("a short step", SHORT_REACH, 6, [(29, 1), (3, 1), (26, 12), (19, 1)]),
        ("a long context", 9 * split_keys, 2 * split_keys, [(9 * split_keys + 50, 2)]),
        ("a single query", 2 * split_keys, 9, [(3 * split_keys, 1)]),
    ):
        sample = dataclasses.replace(sample_attention(attention, reach), top_k=top_k)
        yield Selection(f"select for {name}", device, spec, sample, variant, lengths, stale_nan=True)
