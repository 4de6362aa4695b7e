"""Checks that a model gives its own results on a paged cache, and measures what a quantised one costs it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from hal._cache.cache import KVCache
from hal._cache.groups import planned
from hal._core.errors import UnsupportedError, summarise
from hal._core.specs import CacheSpec
from hal.hf._attention.call import Call, token_local
from hal.hf._cache.config import CacheOptions, PoolConfig, Quantisation, Specs, configure
from hal.hf._cache.forward import paged_logits
from hal.hf._inspect import ModelInfo, inspect_model
from hal.hf._inspect.module_caches import position_overrides
from hal.hf._inspect.overrides import Override
from hal.hf._inspect.runner import ModelRunner, require_plain_adapters
from hal.hf._inspect.sparse import TiesToTheFirst
from hal.hf._inspect.stateful import cut_off

# Two correct ways to compute a token differ by rounding. These are the largest such differences, as relative L2.
ROUNDING = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
# Wider windows and chunks are checked only against their mask's formula.
_WIDEST_TO_RUN = 64
_QUANTISED_TOKENS = 64
_LARGE_ERROR = 0.05
_REMEDIES = (
    Quantisation("int8", "token"),
    Quantisation("int8", "token", rotate=True),
    Quantisation("float8_e4m3fn", "token"),
)


def prepare(runner: ModelRunner, options: CacheOptions) -> PoolConfig:
    """Checks a model, and returns the config of its pool. Raises UnsupportedError if the model fails."""
    with _refusing(runner.model):
        require_plain_adapters(runner.given)
        info = inspect_model(runner)
    pool_config = configure(runner, info, options)
    with _refusing(runner.model):
        _prove(runner, pool_config)
    if not pool_config.spec.verbatim:
        _warn_of_large_error(runner, pool_config)
    return pool_config


@contextlib.contextmanager
def _refusing(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = error if isinstance(error, UnsupportedError) else f"a trial run failed ({summarise(error)})"
        raise UnsupportedError(
            f"hal.hf cannot run this {type(model).__name__}: {str(why).rstrip('.')}. Use its own generate()."
        ) from error


def _prove(runner: ModelRunner, pool_config: PoolConfig) -> None:
    """Runs the trials. The UnsupportedError that a failed one raises holds a clause, which `_refusing` completes."""
    info, limit = pool_config.info, pool_config.info.longest
    attentions = [layer.attention for layer in info.layers]
    spans = [each.window or each.chunk or each.top_k or 0 for each in attentions]
    groups = [2 * layer.cache.tokens_per_entry + 3 for layer in info.compressed]
    length = min(max([16, *groups, *(span + 8 for span in spans if span <= _WIDEST_TO_RUN)]), limit)
    if length < 4:
        raise UnsupportedError(f"it can run on a paged cache for only {length} tokens")
    tokens = runner.trial_tokens(length)
    _check_isolation(runner, info, tokens[:4])
    own_outputs: list[torch.Tensor] = []
    watching = _on_outputs(info, lambda output: own_outputs.append(output.clone()))
    ties = [
        (part.module, "forward", _with_ties_to_the_first(part.module.forward)) for part in info.stateful if part.sparse
    ]
    own = runner.own_output(tokens, [*watching, *ties])
    trained = getattr(runner.config, "max_position_embeddings", None) or limit
    _check_positions(runner, info, tokens[:4], max(min(limit, trained), 4), _cache_class(own))
    cache = pool_config.trial_pool(pool_config.specs_in(Quantisation()), length)
    _check_paged(runner, info, cache, tokens, own.logits[0].float(), own_outputs)


def _with_ties_to_the_first(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with TiesToTheFirst():
            return forward(*args, **kwargs)

    return run


def _tolerance(info: ModelInfo) -> float:
    return ROUNDING[str(info.layers[0].attention.dtype)]


def _check_paged(
    runner: ModelRunner,
    info: ModelInfo,
    cache: KVCache,
    tokens: list[int],
    own_logits: torch.Tensor,
    own_outputs: list[torch.Tensor],
) -> None:
    """Runs the tokens as two requests in different chunks, and compares them with the model's own forward pass.

    Each watched module's output is compared and then replaced by the model's own, so rounding does not build up.
    """
    tolerance = _tolerance(info)
    cache.add("a", tokens)
    cache.add("b", tokens)
    half, wrong = len(tokens) // 2, []
    for single, chunk in ((0, range(half)), (1, range(half, len(tokens)))):
        indices, remaining = [single, *chunk], iter(own_outputs)

        def compare(
            output: torch.Tensor, indices: list[int] = indices, own: Iterator[torch.Tensor] = remaining
        ) -> None:
            right = next(own)[:, indices]
            if output.is_floating_point():
                wrong.append(_differ(output[0].flatten(1), right[0].flatten(1), tolerance))
            else:  # an indexer's choice, in which ties go either way
                wrong.append(bool((output.sort().values != right.sort().values).any(-1).float().mean() > 0.5))
            output.copy_(right)

        batch = {"b": [tokens[single]], "a": [tokens[index] for index in chunk]}
        logits = paged_logits(runner, info, cache, batch, every_token=True, overrides=_on_outputs(info, compare))
        if _differ(logits, own_logits[indices], tolerance):
            raise UnsupportedError("its logits on a paged cache differ from those of its own forward pass")
    # In 16 bits the model's own attention rounds its logits, which spoils the few layers where they are huge.
    if sum(wrong) > (0 if tolerance <= ROUNDING["float32"] else len(wrong) // 4):
        raise UnsupportedError("its attention on a paged cache differs from that in its own forward pass")


def _on_outputs(info: ModelInfo, see: Callable[[torch.Tensor], None]) -> list[Override]:
    """Shows `see` the output [1, tokens, ...] of each module through which tokens affect each other."""

    def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            see(output if isinstance(output, torch.Tensor) else output[0])
            return output

        return run

    others = (part.module for part in info.stateful if part.sparse is None)  # these give their own output in a step
    modules = dict.fromkeys([*(layer.module for layer in info.layers), *others])
    # This wraps whatever `forward` the step gives a module.
    return [(module, "_call_impl", watched(module._call_impl)) for module in modules]  # noqa: SLF001


def _differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    """Both are [tokens, width]. Rounding may send a token to another expert, so a few tokens may be far off."""
    ours, theirs = (each.float().nan_to_num(torch.nan, 0.0, 0.0).clamp(-1e9, 1e9) for each in (ours, theirs))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)
    return not errors.quantile(0.9 if tolerance <= ROUNDING["float32"] else 0.5) <= tolerance


def _check_isolation(runner: ModelRunner, info: ModelInfo, tokens: Sequence[int]) -> None:
    """Looks for state that the pool would not hold: with all known paths cut, a NaN must not reach other tokens."""
    embed = runner.embedding.forward

    def poisoned(*args: Any, **kwargs: Any) -> torch.Tensor:
        embeddings: torch.Tensor = embed(*args, **kwargs)
        if embeddings.shape[:2] != (1, len(tokens)):
            return embeddings
        return embeddings.index_fill(1, torch.tensor([1], device=embeddings.device), torch.nan)

    overrides = [(runner.embedding, "forward", poisoned), *cut_off(info.stateful, len(tokens), runner.device)]
    logits = runner.logits(tokens, range(len(tokens)), token_local, has_masks=info.extends_masks, overrides=overrides)
    if logits[[0, *range(2, len(tokens))]].isnan().any():
        raise UnsupportedError(
            "its tokens affect each other outside attention, through state that is not in its cache, "
            "or its weights give NaN"
        )


def _cache_class(own_output: Any) -> Any:
    """A few models insist on a DynamicCache of their own kind."""
    return next((type(each) for each in own_output.values() if isinstance(each, DynamicCache)), DynamicCache)


def _check_positions(runner: ModelRunner, info: ModelInfo, tokens: Sequence[int], end: int, cache_class: Any) -> None:
    """A token's queries and keys must follow its own position: not its place in the batch, nor others' positions."""
    count, far = len(tokens), range(end - len(tokens), end)

    class LongCache(cache_class):  # type: ignore[misc]
        def get_seq_length(self, *_: object, **__: object) -> int:
            return far.start

    def states(ids: Sequence[int], positions: Sequence[int], **inputs: Any) -> list[torch.Tensor]:
        seen: list[torch.Tensor] = []

        def attend(call: Call) -> torch.Tensor:
            seen.extend(each[0].transpose(0, 1).flatten(1) for each in (call.q, call.key))
            return token_local(call)

        overrides = cut_off(info.stateful, len(ids), runner.device)
        if info.counts_cached_tokens and not inputs:
            modules = [layer.module for layer in info.layers]
            overrides += position_overrides(modules, torch.tensor(positions, device=runner.device))
        runner.logits(ids, positions, attend, only=[0], has_masks=info.extends_masks, overrides=overrides, **inputs)
        return seen

    long_cache = LongCache(config=runner.model.config) if cache_class is DynamicCache else LongCache()
    after_cache = states(tokens, far, use_cache=True, **{runner.cache_keyword: long_cache})
    near = states(tokens, range(count))

    def follows_positions() -> bool:
        mixed = states([*tokens, *tokens], [*far, *range(count)])
        return not any(
            _differ(part, right, _tolerance(info))
            for both, *alone in zip(mixed, after_cache, near, strict=True)
            for part, right in zip(both.split(count), alone, strict=True)
        )

    if follows_positions():
        return
    info.counts_cached_tokens = True
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # it may want more of its cache than a length
        if follows_positions():
            return
    raise UnsupportedError("its queries or keys depend on more than each token's position_ids")


def _warn_of_large_error(runner: ModelRunner, pool_config: PoolConfig) -> None:
    tokens = runner.trial_tokens(min(_QUANTISED_TOKENS, pool_config.info.longest))

    def logits(specs: Specs, **scales: Any) -> torch.Tensor:
        cache = pool_config.trial_pool(specs, len(tokens), **scales)
        cache.add(0, tokens)
        return paged_logits(runner, pool_config.info, cache, {0: tokens}, every_token=True).nan_to_num(neginf=0.0)

    right = logits(pool_config.specs_in(Quantisation()))

    def error_of(specs: Specs, **scales: Any) -> float:
        return float((logits(specs, **scales) - right).norm() / right.norm().clamp_min(1e-30))

    if (error := error_of(pool_config.specs_in(pool_config.options.format), **pool_config.scales)) < _LARGE_ERROR:
        return
    spec = pool_config.spec
    chosen = pool_config.options.format._asdict()
    given = " and ".join(name for name in ("kv_dtype", "value_dtype", "kv_scales") if chosen[name] is not None)
    remedy = f"Drop {given} to keep the cache in the model's own dtype"
    for other in _REMEDIES:
        specs = pool_config.specs_in(other)
        if (
            not any(pool_config.backend.unsupported(*pair) for pair in planned(specs))
            and (less := error_of(specs)) < _LARGE_ERROR
        ):
            remedy = f"Use {_as_options(other, spec)}, which gives {less:.1%}, or drop {given}"
            break
    stored = f"{spec.dtype} keys and {spec.value_dtype} values" if spec.value_dtype else spec.dtype
    warnings.warn(
        f"With a cache in {'rotated ' if spec.rotate else ''}{stored}, this model's logits have an error of "
        f"{error:.0%} (relative L2, on {len(tokens)} random tokens). {remedy}.",
        stacklevel=4,  # past `prepare` and the constructor that called it
    )


def _as_options(remedy: Quantisation, current: CacheSpec) -> str:
    """What a user must pass to get from the current format to the remedy."""
    options = [f"kv_scales={remedy.kv_scales!r}"]
    if current.value_dtype:
        options.append("value_dtype=None")
    if remedy.rotate != current.rotate:
        options.append(f"rotate={remedy.rotate}")
    return f"kv_dtype={remedy.kv_dtype!r} with {' and '.join(options)}"
