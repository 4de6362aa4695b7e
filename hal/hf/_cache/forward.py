"""One forward pass with attention through a step of the pool."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from hal._backend.backend import Backend
from hal._cache.cache import KVCache
from hal._cache.step import CacheStep
from hal._core.errors import HalError, UnsupportedError
from hal._core.memory import allocating
from hal._core.merge import merge_states
from hal.hf._attention.call import USUAL_OPTIONS, Call, by_token
from hal.hf._inspect import Layer, ModelInfo
from hal.hf._inspect.module_caches import position_overrides
from hal.hf._inspect.overrides import Override
from hal.hf._inspect.runner import ModelRunner
from hal.hf._inspect.sparse import Notes, Stream
from hal.hf._inspect.stateful import StatefulStep

Batch = Mapping[Any, Sequence[int]]


class PagedPass:
    """Follows a model's calls of attention through one step, and refuses any that was not seen in inspection."""

    _chosen: torch.Tensor | None = None

    def __init__(self, layers: Sequence[Layer], backend: Backend, step: CacheStep) -> None:
        self.layers, self.backend, self.step = layers, backend, step
        self.calls = 0

    def next_layer(self, call: Call) -> Layer:
        if self.calls == len(self.layers) or call.settings() != (layer := self.layers[self.calls]).settings:
            raise changed()
        if not USUAL_OPTIONS.issuperset(call.options) and call.unknown_option(
            *["indices"] * bool(layer.attention.top_k)
        ):
            raise changed()
        self.calls += 1
        return layer

    def attend(
        self,
        layer: Layer,
        q: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        notes: Notes,
        indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[tokens, heads, value_dim], from tensors [tokens, heads, dim]. For MLA, `key` is the latent and RoPE.

        notes: those of the layer's `sparse`. indices: the model's own choice, which counts unless the pool chooses.
        """
        step, sparse = self.step, layer.sparse
        new_key, new_value = (key, None if layer.cache.latent_dim else value) if layer.writes else (None, None)
        if sparse is not None and sparse.keys is not None:
            keys, (home, field) = self._entries(notes["keys"], sparse.keys).to(sparse.keys.dtype), layer.keys_in
            chosen = step.select(home, notes["q"].to(keys.dtype), notes["weights"].float(), keys, field=field)
            sparse.choose_for_zero_queries(chosen, notes["q"], step.positions)
            self._chosen = chosen if sparse.rows else sparse.tokens_of(chosen, step.positions)
        if sparse is not None and sparse.rows is not None:
            rows = self._entries(notes["rows"], sparse.rows).to(q.dtype)[:, None]
            far = step.attend(layer.rows_in, q, rows, indices=self._chosen if sparse.keys else None, return_lse=True)
            near = step.attend(layer.stored_in, q, new_key, sinks=sinks, return_lse=True)
            return merge_states(far[0], far[1], near[0], near[1])[0]
        if layer.attention.top_k and self._chosen is not None:  # a layer without an indexer takes the last one's
            indices = self._chosen
        if not layer.absorbs:
            out: torch.Tensor = step.attend(layer.stored_in, q, new_key, new_value, sinks=sinks, indices=indices)
            return out
        # The keys' up-projection moves onto the queries, and the values' onto the output.
        latent_dim = layer.cache.value_dim
        plain_dim = q.shape[2] - (layer.cache.head_dim - latent_dim)
        up = layer.module.kv_b_proj.weight.view(q.shape[1], -1, latent_dim)
        by_head = q.transpose(0, 1)
        absorbed = (by_head[..., :plain_dim] @ up[:, :plain_dim]).to(q.dtype)  # autocast may have changed it
        q = torch.cat([absorbed, by_head[..., plain_dim:]], -1).transpose(0, 1)
        latents: torch.Tensor = step.attend(layer.stored_in, q, new_key, sinks=sinks, indices=indices)
        values: torch.Tensor = latents.transpose(0, 1) @ up[:, plain_dim:].mT
        return values.transpose(0, 1).contiguous()

    def _entries(self, by_token: torch.Tensor, stream: Stream) -> torch.Tensor:
        """The items of the tokens that end a group."""
        ratio = stream.tokens_per_entry
        return by_token if ratio == 1 else by_token[(self.step.positions + 1) % ratio == 0]

    def finish(self) -> None:
        """Raises unless the step may be committed."""
        if self.calls != len(self.layers):
            raise changed()
        self.backend.check_errors()


@allocating("a step")
def paged_logits(
    runner: ModelRunner,
    info: ModelInfo,
    cache: KVCache,
    batch: Batch,
    *,
    parents: Batch | None = None,
    accept: Callable[[torch.Tensor], Batch] | None = None,
    every_token: bool = False,
    after_layer: Callable[[int], object] | None = None,
    overrides: Iterable[Override] = (),
) -> torch.Tensor:
    """Runs a ragged batch in one step, with the options of `Engine.forward`, and gives its float32 logits.

    It raises if a number is not finite, so that the step is abandoned and no later request can hit its keys.
    """
    sums: list[torch.Tensor] = []

    def note(stored: torch.Tensor) -> None:
        sums.append(stored.sum(dtype=torch.float32))

    def attend(call: Call) -> torch.Tensor:
        layer, indices = paged.next_layer(call), None
        if layer.attention.top_k:  # the mask that comes with the choice is for one sequence, and is not needed
            indices = call.options["indices"][0].int().contiguous()
        elif call.mask is not None and not (info.extends_masks and call.formula and call.formula.unread):
            raise changed()
        q, key, value = map(by_token, (call.q, call.key, call.value))
        out = paged.attend(layer, q, key, value, call.options.get("s_aux"), stateful.notes if stateful else {}, indices)
        if layer.writes:
            note(key)
            note(value)
            if after_layer is not None:
                after_layer(layer.stored_in)
        if after_layer is not None and layer.sparse is not None:
            for number, own in enumerate(info.compressed, len(cache.layers) - len(info.compressed)):
                if own.index == layer.index:
                    after_layer(number)
        return out[None]

    with cache.step(batch, parents=parents) as step:
        layers, paged = info.layers, PagedPass(info.layers, cache.backend, step)
        changes: list[Override] = [(each.module, "expand_kv", _latent_only) for each in layers if each.absorbs]
        if (stateful := StatefulStep(info.stateful, step, note) if info.stateful else None) is not None:
            changes += stateful.overrides()
        if info.counts_cached_tokens:
            changes += position_overrides([layer.module for layer in layers], step.positions)
        logits = runner.logits(
            [token for tokens in batch.values() for token in tokens],
            step.positions,
            attend,
            only=None if every_token else [end - 1 for end in itertools.accumulate(step.q_lens)],
            has_masks=info.extends_masks,
            overrides=[*changes, *overrides],
        )
        paged.finish()
        if not torch.cat([logits.amax(-1), torch.stack(sums)]).isfinite().all():
            raise HalError(
                "The model's logits are not finite, or its keys or values are not. "
                "Check its weights, or use a dtype of wider range."
            )
        step.commit(None if accept is None else accept(logits))
    return logits


def _latent_only(latent: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([latent, rope], -1), latent


def changed() -> UnsupportedError:
    return UnsupportedError(
        "The model's attention calls differ from those that were proved. Make a new Engine or PagedCache for it."
    )
