"""Checks that a model gives its own results on a ragged, chunked batch, before it is trusted."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from hal._cache.cache import KVCache
from hal._core.errors import UnsupportedError, summarise
from hal.hf._call import Call, token_local
from hal.hf._hooks import HookedModel
from hal.hf._overrides import Override
from hal.hf._paged import paged_logits
from hal.hf._quantised import warn_of_large_error
from hal.hf._recipe import CacheOptions, Recipe
from hal.hf._survey import Survey, survey
from hal.hf._wrappers import require_plain_adapters

# Two right ways to compute a token differ by rounding. This is the most that we put down to it, as relative L2.
_ROUNDING = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
# Wider windows are proved from their mask's formula alone.
_WIDEST_WINDOW_TO_RUN = 64


def prepare(hooked: HookedModel, options: CacheOptions) -> Recipe:
    """The recipe for a model's pool, once the model is proved."""
    with _refusing(hooked.model):
        require_plain_adapters(hooked.given)
        found = survey(hooked)
    recipe = Recipe(hooked, found, options)
    with _refusing(hooked.model):
        _prove(hooked, recipe)
    if recipe.format.scale_kind:
        warn_of_large_error(hooked, recipe)
    return recipe


@contextlib.contextmanager
def _refusing(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = error if isinstance(error, UnsupportedError) else f"a trial run failed ({summarise(error)})"
        raise UnsupportedError(
            f"hal.hf cannot run this {type(model).__name__}: {str(why).rstrip('.')}. Use its own generate()."
        ) from error


def _prove(hooked: HookedModel, recipe: Recipe) -> None:
    """Raises UnsupportedError with a clause that says why."""
    found, limit = recipe.found, recipe.found.longest
    windows = [layer.attention.window or 0 for layer in found.layers]
    length = min(max([16, *(window + 8 for window in windows if window <= _WIDEST_WINDOW_TO_RUN)]), limit)
    if length < 4:
        raise UnsupportedError(f"it can be followed for {length} tokens only")
    tokens = hooked.trial_tokens(length)
    tolerance = _ROUNDING[str(found.layers[0].attention.dtype)]
    _check_isolation(hooked, tokens[:4])
    trained = getattr(hooked.config, "max_position_embeddings", None) or limit
    _check_positions(hooked, tokens[:4], max(min(limit, trained), 4), tolerance)
    _check_paged(hooked, found, recipe.trial_pool(recipe.specs_in(None), length), tokens, tolerance)


def _check_paged(hooked: HookedModel, found: Survey, cache: KVCache, tokens: list[int], tolerance: float) -> None:
    """Runs the tokens as two requests in different chunks, beside the model's own forward pass.

    Each attention module's output is compared and then replaced by the model's own, so rounding does not build up.
    """
    own_outputs: list[torch.Tensor] = []
    own = hooked.own_output(tokens, _on_outputs(found, lambda output: own_outputs.append(output.clone())))
    own_logits = own.logits[0].float()
    cache.add("a", tokens)
    cache.add("b", tokens)
    half, wrong = len(tokens) // 2, []
    for single, chunk in ((0, range(half)), (1, range(half, len(tokens)))):
        indices, remaining = [single, *chunk], iter(own_outputs)

        def compare(
            output: torch.Tensor, indices: list[int] = indices, own: Iterator[torch.Tensor] = remaining
        ) -> None:
            right = next(own)[:, indices]
            wrong.append(_differ(output[0].flatten(1), right[0].flatten(1), tolerance))
            output.copy_(right)

        batch = {"b": [tokens[single]], "a": [tokens[index] for index in chunk]}
        logits = paged_logits(hooked, found, cache, batch, every_token=True, overrides=_on_outputs(found, compare))
        if _differ(logits, own_logits[indices], tolerance):
            raise UnsupportedError("its logits on a paged cache differ from those of its own forward pass")
    # In 16 bits the model's own attention rounds its logits, which spoils the few layers where they are huge.
    if sum(wrong) > (0 if tolerance <= _ROUNDING["float32"] else len(wrong) // 4):
        raise UnsupportedError("its attention on a paged cache differs from that in its own forward pass")


def _on_outputs(found: Survey, see: Callable[[torch.Tensor], None]) -> list[Override]:
    """Shows `see` each attention module's output, [1, tokens, width]."""

    def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            see(output if isinstance(output, torch.Tensor) else output[0])
            return output

        return run

    modules = dict.fromkeys(layer.module for layer in found.layers)
    return [(module, "forward", watched(module.forward)) for module in modules]


def _differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    """Both are [tokens, width]. Rounding may send a token to another expert, so a few tokens may be far off."""
    ours, theirs = (each.float().nan_to_num(torch.nan, 0.0, 0.0).clamp(-1e9, 1e9) for each in (ours, theirs))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)
    return not errors.quantile(0.9 if tolerance <= _ROUNDING["float32"] else 0.5) <= tolerance


def _check_isolation(hooked: HookedModel, tokens: Sequence[int]) -> None:
    """With attention cut off, a NaN in one token can reach another only through state that we would not cache."""

    embed = hooked.embedding.forward

    def poisoned(*args: Any, **kwargs: Any) -> torch.Tensor:
        embeddings: torch.Tensor = embed(*args, **kwargs)
        if embeddings.shape[:2] != (1, len(tokens)):
            return embeddings
        return embeddings.index_fill(1, torch.tensor([1], device=embeddings.device), torch.nan)

    overrides = [(hooked.embedding, "forward", poisoned)]
    logits, _ = hooked.logits(tokens, range(len(tokens)), token_local, overrides=overrides)
    if logits[[0, *range(2, len(tokens))]].isnan().any():
        raise UnsupportedError(
            "its tokens affect each other outside attention (a recurrent, convolutional or linear-attention layer), "
            "or its weights give NaN"
        )


def _check_positions(hooked: HookedModel, tokens: Sequence[int], end: int, tolerance: float) -> None:
    """A token's queries and keys must follow its own position: not its place in the batch, nor others' positions."""

    class LongCache(DynamicCache):  # type: ignore[misc]
        def get_seq_length(self, *_: object, **__: object) -> int:
            return end - len(tokens)

    def states(order: Sequence[int], positions: Sequence[int], **inputs: Any) -> list[torch.Tensor]:
        seen: list[torch.Tensor] = []

        def attend(call: Call) -> torch.Tensor:
            seen.extend(each[0].transpose(0, 1).flatten(1) for each in (call.q, call.key))
            return token_local(call)

        hooked.logits([tokens[index] for index in order], positions, attend, only=[0], **inputs)
        return seen

    count, far = len(tokens), range(end - len(tokens), end)
    mixed = states([*range(count)] * 2, [*far, *range(count)])
    near = states(range(count), range(count))
    after_cache = states(
        range(count), far, use_cache=True, **{hooked.cache_keyword: LongCache(config=hooked.model.config)}
    )
    for both, *alone in zip(mixed, after_cache, near, strict=True):
        if any(_differ(part, right, tolerance) for part, right in zip(both.split(count), alone, strict=True)):
            raise UnsupportedError("its queries or keys depend on more than each token's position_ids")
