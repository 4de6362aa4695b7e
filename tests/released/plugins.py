"""Plugins as vendors wrote them against release 0.1.0. Never edit them to suit a later release."""

import dataclasses
import math

import torch

import hal
from hal_backends.reference import ReferenceBackend


def _places(layer, slots):
    """The rows that are not padding, and their blocks and offsets."""
    real = slots >= 0
    return real, slots[real] // layer.spec.block_size, slots[real] % layer.spec.block_size


class ScratchPlan(hal.BasePlan):
    def __init__(self, backend, spec, attention, capacity=None):
        super().__init__(backend, spec, attention, capacity)
        self.sequences = []

    def schedule(self, step):
        self.sequences = list(
            zip(step.block_tables[:, 0], step.kv_lens[:, 0].tolist(), step.q_lens.tolist(), strict=True)
        )

    @torch.inference_mode()
    def attend(self, call):
        size, group = self.spec.block_size, self.attention.num_heads // self.spec.num_kv_heads
        window, start = self.attention.window or math.inf, 0
        for table, kv_len, q_len in self.sequences:
            if not q_len:
                continue
            positions = torch.arange(max(0, kv_len - q_len - window + 1), kv_len)
            keys, values = (
                call.layer.as_nhd(cache)[table[positions // size], positions % size].float().repeat_interleave(group, 1)
                for cache in (call.layer.key, call.layer.value)
            )
            distance = torch.arange(kv_len - q_len, kv_len)[:, None] - positions
            logits = torch.einsum("qhd,khd->hqk", call.q[start : start + q_len].float(), keys) * self.scale
            logits = logits.masked_fill((distance < 0) | (distance >= window), -math.inf)
            lse = logits.logsumexp(-1)
            weights = logits.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)
            call.out[start : start + q_len] = torch.einsum("hqk,khd->qhd", weights, values)
            if call.lse is not None:
                call.lse[start : start + q_len] = lse.T
            start += q_len


class FromScratch(hal.Backend):
    """Every hook is its own."""

    name = "released_scratch"
    contract_version = 1
    priority = 1
    device_type = "cpu"
    plan_class = ScratchPlan
    capabilities = hal.Capabilities(dtypes=("float32",), block_sizes=(4, 16), max_head_dim=64, window=True, lse=True)

    def __init__(self, device=None, arch=None):
        super().__init__(device, arch)

    def unavailable(self):
        return None

    def describe(self):
        return {**super().describe(), "driver": "1.0"}

    def unsupported(self, spec, attention=None):
        reasons = super().unsupported(spec, attention)
        return [*reasons, "It takes at most 8 KV heads."] if spec.num_kv_heads > 8 else reasons

    def check_slots(self, layer, slots):
        return super().check_slots(layer, slots).long()

    @torch.inference_mode()
    def store(self, layer, key, value, slots):
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                layer.as_nhd(layer.key)[divmod(slot, layer.spec.block_size)] = key[token]
                layer.as_nhd(layer.value)[divmod(slot, layer.spec.block_size)] = value[token]

    @torch.inference_mode()
    def load(self, layer, slots, key, value):
        real, blocks, offsets = _places(layer, slots)
        key.zero_()[real] = layer.as_nhd(layer.key)[blocks, offsets]
        value.zero_()[real] = layer.as_nhd(layer.value)[blocks, offsets]


class OwnAttend(ReferenceBackend):
    """It inherits the reference's capabilities. Its kernel knows the options of its day, and no others."""

    name = "released_attend"

    class plan_class(ReferenceBackend.plan_class):
        def attend(self, call):
            known = ("num_heads", "scale", "causal", "window", "softcap", "sinks", "alibi", "dtype")
            attention = hal.AttentionSpec(**{name: getattr(self.attention, name) for name in known})
            kernel = ReferenceBackend.plan_class(ReferenceBackend(), self.spec, attention)
            step = self.step
            kernel.step = hal.Step(
                step.block_tables, step.kv_lens, step.q_lens, step.tokens, step.max_kv_len, step.blocks_needed
            )
            kernel.attend(
                hal.AttentionCall(
                    call.q,
                    call.layer,
                    call.out,
                    call.lse,
                    call.sinks,
                    call.alibi_slopes,
                    call.scores,
                    call.score_queries,
                )
            )


class Narrowed(OwnAttend):
    """It derives its capabilities from the reference's, and keeps a copy of the tables of its own."""

    name = "released_narrowed"
    capabilities = dataclasses.replace(ReferenceBackend.capabilities, dtypes=("bfloat16", "int8"), mla=False)

    class plan_class(OwnAttend.plan_class):
        def update(self, meta):
            super().update(meta)
            self.step = dataclasses.replace(self.step, block_tables=self.step.block_tables.clone())


class Wrong(FromScratch):
    """It gives a conformance report a case of each status."""

    name = "released_wrong"
    capabilities = dataclasses.replace(FromScratch.capabilities, dtypes=("bfloat16",))

    class plan_class(ScratchPlan):
        def attend(self, call):
            call.out.zero_()


@hal.hookimpl
def hal_backends():
    return [FromScratch, OwnAttend, Narrowed, Wrong]
