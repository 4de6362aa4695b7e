"""Modules that carry data from token to token outside attention: recurrences, convolutions, indexers and compressors.

Their code is the model's own. In a ragged batch they are run for each sequence apart, on memory from the pool.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hal._cache.step import CacheStep
from hal._core.errors import UnsupportedError
from hal._core.fields import Field
from hal.hf._attention.call import Call, token_local
from hal.hf._inspect.module_caches import Caller, DenseKeys, State, StateCache
from hal.hf._inspect.overrides import Override
from hal.hf._inspect.runner import ModelRunner
from hal.hf._inspect.sparse import Keep, Notes, Sparse, Stream, recognise

Arguments = dict[str, Any]
_TOKENS = 7  # other axes seldom have this size, so the token axis can be recognised by it


@dataclass(frozen=True)
class Stateful:
    """One such module, and what it keeps in the pool."""

    module: Any
    call: Caller
    depth: int
    """The model's number of layers."""
    per_token: tuple[bool, ...] | None
    """Which of its outputs are [1, tokens, ...], if it gives a tuple. The others are not used."""
    state: tuple[Field, ...]
    state_layer: int
    """Its place among the pool's `states`, if it has any."""
    own_dtypes: dict[str, torch.dtype]
    """Those of its state, as it computes with it."""
    before_call: int
    """The number of the call of attention that follows it."""
    sparse: Sparse | None
    """What it is, if it is a compressor, or an indexer for which the pool chooses."""
    keys: Field | None
    """The key for each token of any other indexer."""
    resumes_singly: bool
    """Its code for several tokens at once ignores the state so far, as Mamba-1's does."""
    keys_layer: int = 0
    """The pool's layer that has `keys`."""


@dataclass(frozen=True)
class _Run:
    """Requests that go through a module together, as one batch."""

    requests: list[Hashable]
    tokens: torch.Tensor
    """[requests, count]: where their tokens lie in the step."""
    start: int
    """How many tokens the first had before the step. It is 0 for all of them, or for none."""
    stops: tuple[int, ...]
    """The counts of tokens after which the pool wants the state."""


class StatefulStep:
    """Runs the stateful modules for one step of the pool. It calls `stored` with each tensor that it stores."""

    def __init__(self, parts: Sequence[Stateful], step: CacheStep, stored: Callable[[torch.Tensor], None]) -> None:
        self._parts, self._step, self._stored = parts, step, stored
        self._tokens = sum(step.q_lens)
        self.notes = Notes()
        """Those of the last indexer or compressor, each [tokens, ...]."""
        firsts = [0, *itertools.accumulate(step.q_lens)][:-1]
        has_state = any(part.state for part in parts)
        self._alone = [
            _Run(
                [request],
                torch.arange(first, first + count, device=step.positions.device)[None],
                start,
                tuple(step.state_stops(request)) if has_state else (count,),
            )
            for request, first, count, start in zip(
                step.requests, firsts, step.q_lens, step.positions[firsts].tolist(), strict=True
            )
        ]
        alike: dict[object, list[_Run]] = {}
        for run in self._alone:
            alike.setdefault((run.start == 0, run.stops), []).append(run)
        self._together = [
            _Run(
                [run.requests[0] for run in runs], torch.cat([run.tokens for run in runs]), runs[0].start, runs[0].stops
            )
            for runs in alike.values()
        ]

    def overrides(self) -> list[Override]:
        return [(part.module, "forward", functools.partial(self._forward, part)) for part in self._parts]

    def _forward(self, part: Stateful, /, *args: Any, **kwargs: Any) -> Any:
        arguments = part.call.named(args, kwargs)
        outputs: list[tuple[torch.Tensor, Any]] = []
        noted: list[tuple[torch.Tensor, Notes]] = []
        new_keys = []
        for run in self._together if part.keys is None else self._alone:
            state, dense = self._state_before(part, run), DenseKeys(self._keys_before(part, run))
            for begin, end in itertools.pairwise(self._cuts(part, run)):
                tokens = run.tokens[:, begin:end]
                keep: Keep = dense
                if part.sparse is None:
                    own = _select(arguments, self._tokens, tokens, _counts(tokens, run.start + end))
                else:  # it needs no count of earlier tokens, so sequences of any length can run together
                    positions = self._step.positions[tokens]
                    own = _select(arguments, self._tokens, tokens, torch.cat([positions[:, :1], positions + 1], 1))
                    noted.append((tokens, {}))
                    keep = functools.partial(part.sparse.keep, noted[-1][1])
                outputs.append((tokens, part.call(own, cache := StateCache(part.depth, state, keep))))
                state = cache.read_state()
                if part.state and end in run.stops:
                    self._save(part, run, state, end)
            if dense.keys is not None:
                new_keys.append(dense.keys[run.start :])
        if part.keys is not None:
            self._stored(all_new := torch.cat(new_keys))
            self._step.write_field(part.keys_layer, part.keys.name, all_new)
        for name in noted[0][1] if noted else ():
            self.notes[name] = _join([(tokens, notes[name]) for tokens, notes in noted], self._tokens)[0]
            self._stored(self.notes[name])
        return _joined(part, outputs, self._tokens)

    def _cuts(self, part: Stateful, run: _Run) -> Sequence[int]:
        count = run.stops[-1]
        if not part.state:
            return 0, count
        if part.resumes_singly:
            return 0, *range(1 if run.start else run.stops[0], count + 1)
        return 0, *run.stops

    def _state_before(self, part: Stateful, run: _Run) -> State | None:
        if not part.state or not run.start:
            return None
        states = [self._step.get_state(part.state_layer, request) for request in run.requests]
        return {name: torch.stack([x[name] for x in states]).to(dtype) for name, dtype in part.own_dtypes.items()}

    def _keys_before(self, part: Stateful, run: _Run) -> torch.Tensor | None:
        if part.keys is None:
            return None
        return self._step.read_field(part.keys_layer, part.keys.name, run.requests[0])[: run.start]

    def _save(self, part: Stateful, run: _Run, state: State, tokens: int) -> None:
        for tensor in state.values():
            self._stored(tensor)
        for index, request in enumerate(run.requests):
            own = {field.name: state[field.name][index].to(field.dtype) for field in part.state}
            self._step.set_state(part.state_layer, request, own, tokens=tokens)


def cut_off(parts: Sequence[Stateful], tokens: int, device: torch.device) -> list[Override]:
    """Makes each token a sequence of its own in these modules, so that they carry nothing between tokens."""
    each_alone = torch.arange(tokens, device=device)[:, None]

    def forward(part: Stateful, /, *args: Any, **kwargs: Any) -> Any:
        if part.sparse is not None and part.sparse.rows is not None:
            return part.sparse.no_rows(tokens, device)
        output = part.call(_select(part.call.named(args, kwargs), tokens, each_alone, _counts(each_alone, 1)), None)
        return _joined(part, [(each_alone, output)], tokens)

    return [(part.module, "forward", functools.partial(forward, part)) for part in parts]


def _counts(tokens: torch.Tensor, seen: int) -> torch.Tensor:
    """The running count of tokens, for sequences that have `seen` tokens with `tokens` [sequences, count]."""
    return torch.arange(seen + 1, device=tokens.device).repeat(len(tokens), 1)


def _select(arguments: Arguments, total: int, tokens: torch.Tensor, counts: torch.Tensor) -> Arguments:
    """A call's arguments for `tokens` [sequences, count] alone."""

    def select(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:2] == (1, total):
            return tensor[0, tokens]
        if tensor.shape == (1, total + 1) and tensor.dtype == torch.int64:  # an indexer's running count of tokens
            return counts
        return tensor

    selected: Arguments = tree_map_only(torch.Tensor, select, arguments)
    return selected


def _join(pieces: list[tuple[torch.Tensor, torch.Tensor]], total: int) -> torch.Tensor:
    """[1, total, ...], from some tokens' places [sequences, count] with their values [sequences, count, ...]."""
    whole = pieces[0][1].new_empty(total, *pieces[0][1].shape[2:])
    for tokens, piece in pieces:
        whole[tokens] = piece
    return whole[None]


def _joined(part: Stateful, outputs: list[tuple[torch.Tensor, Any]], total: int) -> Any:
    """The module's output for the whole step, from those for some of its tokens."""
    if part.sparse is not None and part.sparse.rows is not None:
        return part.sparse.no_rows(total, outputs[0][0].device)
    if part.per_token is None:
        return _join(outputs, total)
    return tuple(
        _join([(tokens, output[index]) for tokens, output in outputs], total) if wanted else None
        for index, wanted in enumerate(part.per_token)
    )


def find_stateful(runner: ModelRunner, attending: set[Any], has_masks: bool) -> list[Stateful]:
    """`attending` are the modules that call attention."""
    candidates = [
        module
        for module in runner.model.modules()
        if attending.isdisjoint(module.modules()) and _takes_cache(module)  # the cheaper test comes first
    ]
    found = _watch(runner, candidates, has_masks) if candidates else []
    inner = {child for part in found for child in part.module.modules() if child is not part.module}
    if any(part.module in inner for part in found):  # the outer module's cache then serves those inside it too
        found = _watch(runner, [part.module for part in found if part.module not in inner], has_masks)
    return found


def _takes_cache(module: torch.nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.") and Caller(module).cache_keyword is not None


def _watch(runner: ModelRunner, modules: list[Any], has_masks: bool) -> list[Stateful]:
    found: list[Stateful] = []
    depth, attended = runner.config.num_hidden_layers, 0
    choice, pool_chooses, is_inside = None, True, False

    def attend(call: Call) -> torch.Tensor:
        nonlocal attended, pool_chooses
        attended += 1
        if (indices := call.options.get("indices")) is not None:
            pool_chooses &= indices is choice  # nothing came between indexer and attention
        return token_local(dataclasses.replace(call, value=call.value[:, :, :_TOKENS]))

    def forward(module: Any, call: Caller, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal choice, pool_chooses, is_inside
        if is_inside:
            return call.forward(*args, **kwargs)
        arguments, streams = call.named(args, kwargs), list[Stream]()

        def keep(stream: Stream, new: torch.Tensor, _counts: torch.Tensor) -> torch.Tensor:
            streams.append(stream)
            return new

        def run(keep: Keep, past: int) -> Any:
            tokens = torch.arange(_TOKENS, device=runner.device)[None]
            own = _select(arguments, _TOKENS, tokens, _counts(tokens, past + _TOKENS))
            return call(own, StateCache(depth, keep=keep))

        output = call(arguments, cache := StateCache(depth, keep=keep))
        if not (state := cache.read_state()) and not streams:
            return output
        if any(part.module is module for part in found):
            raise UnsupportedError("a module with recurrent state runs twice in one forward pass")
        sparse = keys = None
        if streams:
            is_inside = True
            sparse, keys = recognise(streams, output, run), streams[-1]
            choice, pool_chooses, is_inside = output, pool_chooses and sparse is not None, False
        # A compressor's projections stay in float32 in some loadings of a 16-bit model, and its state fits all.
        stored = torch.float32 if sparse is not None and sparse.rows is not None else None
        part = Stateful(
            module,
            call,
            depth,
            per_token=None if isinstance(output, torch.Tensor) else tuple(map(_is_per_token, output)),
            state=tuple(
                Field(name, stored or x.dtype, tuple(x.shape[1:]), per="sequence") for name, x in state.items()
            ),
            state_layer=sum(bool(part.state) for part in found),
            own_dtypes={name: each.dtype for name, each in state.items()},
            before_call=attended,
            sparse=sparse,
            keys=None if keys is None else Field(keys.name, keys.dtype, (keys.width,), per="token"),
            resumes_singly=not streams and _ignores_state(call, arguments, depth, state),
        )
        found.append(part)
        return output

    overrides = [(module, "forward", functools.partial(forward, module, Caller(module))) for module in modules]
    runner.logits(
        runner.trial_tokens(_TOKENS), range(_TOKENS), attend, only=[0], has_masks=has_masks, overrides=overrides
    )
    calls = [part.before_call for part in found if part.keys is not None]
    if pool_chooses and len(set(calls)) == len(calls):
        return [dataclasses.replace(part, keys=None) for part in found]
    return [dataclasses.replace(part, sparse=None) for part in found]


def _is_per_token(output: object) -> bool:
    return isinstance(output, torch.Tensor) and output.shape[:2] == (1, _TOKENS)


def _ignores_state(call: Caller, arguments: dict[str, Any], depth: int, state: State) -> bool:
    """A NaN in any part of the state must reach the output of the tokens that follow, however faint the state is."""
    for spoilt in (name for name, tensor in state.items() if tensor.is_floating_point()):
        copy = {
            name: torch.full_like(each, torch.nan) if name == spoilt else each.clone() for name, each in state.items()
        }
        output = call(arguments, StateCache(depth, copy))
        outputs = [output] if isinstance(output, torch.Tensor) else filter(_is_per_token, output)
        if not any(each.isnan().any() for each in outputs):
            return True
    return False
