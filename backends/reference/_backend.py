"""What the reference backend declares, and its write and read."""

import dataclasses

import torch

import hal
from hal_backends.reference._attention import ReferencePlan
from hal_backends.reference._rows import gather, scatter


class ReferenceBackend(hal.Backend):
    """A slow backend in plain torch. Subclass it, and override one method at a time.

    What it declares never grows, so a plugin never inherits a claim that its kernel has not heard of. Its code serves
    every other feature too, and `hal.get_backend("reference")` gives a subclass that declares them all. Declare each
    one that your kernel serves, as in `dataclasses.replace(ReferenceBackend.capabilities, chunk=True)`. Override
    `describe` too, or reports will describe this class.
    """

    name = "reference"
    priority = 0
    plan_class = ReferencePlan
    capabilities = hal.Capabilities(
        dtypes=("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int8", "int4"),
        mla=True,
        value_head_dim=True,
        per_head=True,
        strided=True,
        non_causal=True,
        window=True,
        softcap=True,
        sinks=True,
        alibi=True,
        lse=True,
        scores=True,
    )

    def describe(self) -> dict[str, str]:
        return {"kernels": "plain torch", **super().describe()}

    @torch.inference_mode()
    def store(self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        tokens, heads, where = self._locate(layer, slots)
        # Of two writes to a slot the last wins throughout, so that its key, value and scales stay together.
        places = where if layer.spec.per_head else where * layer.spec.num_kv_heads + heads
        ordered, order = places.sort(stable=True)
        last = order[ordered.diff(append=ordered[-1:] + 1) != 0]
        tokens, heads, where = tokens[last], heads[last], where[last]
        scatter(layer, "key", where, heads, layer.spec.rotated(key[tokens, heads]))
        if value is not None:
            scatter(layer, "value", where, heads, layer.spec.rotated(value[tokens, heads]))

    @torch.inference_mode()
    def load(self, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        tokens, heads, where = self._locate(layer, slots)
        key.zero_()[tokens, heads] = layer.spec.unrotated(gather(layer, "key", where, heads))
        if value is not None:
            value.zero_()[tokens, heads] = layer.spec.unrotated(gather(layer, "value", where, heads))

    @staticmethod
    def _locate(layer: hal.LayerCache, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The token, head and slot, each [rows], of every row that is not padding."""
        by_head = slots.long().reshape(len(slots), -1).expand(-1, layer.spec.num_kv_heads)
        tokens, heads = (by_head >= 0).nonzero(as_tuple=True)
        return tokens, heads, by_head[tokens, heads]


class FullReferenceBackend(ReferenceBackend):
    """The backend that is registered as `reference`. Each new capability is declared here."""

    capabilities = dataclasses.replace(
        ReferenceBackend.capabilities,
        dtypes=hal.Format.names(),
        chunk=True,
        key_ranges=True,
        mask=True,
        top_k=True,
        head_scales=True,
        value_dtype=True,
        rotate=True,
        head_indices=True,
        select=True,
    )
