"""Modules that carry data from token to token outside attention: recurrences, convolutions and sparse indexers.

Their code is the model's own. In a ragged batch they are run for each sequence apart, on memory from the pool.
"""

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
from hal.hf._inspect.module_caches import Caller, State, StateCache
from hal.hf._inspect.overrides import Override
from hal.hf._inspect.runner import ModelRunner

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
    keys: Field | None
    """An indexer's key for each token."""
    keys_layer: int
    """The pool's layer that has that field."""
    resumes_singly: bool
    """Its code for several tokens at once ignores the state so far, as Mamba-1's does."""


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
        new_keys = []
        for run in self._together if part.keys is None else self._alone:
            state, keys = self._state_before(part, run), self._keys_before(part, run)
            for begin, end in itertools.pairwise(self._cuts(part, run)):
                tokens, cache = run.tokens[:, begin:end], StateCache(part.depth, state, keys)
                outputs.append((tokens, part.call(_select(arguments, self._tokens, tokens, run.start + end), cache)))
                state, keys = cache.read_state(), cache.keys
                if part.state and end in run.stops:
                    self._save(part, run, state, end)
            if keys is not None:
                new_keys.append(keys[run.start :])
        if part.keys is not None:
            self._stored(all_new := torch.cat(new_keys))
            self._step.write_field(part.keys_layer, part.keys.name, all_new)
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
        return {field.name: torch.stack([state[field.name] for state in states]) for field in part.state}

    def _keys_before(self, part: Stateful, run: _Run) -> torch.Tensor | None:
        if part.keys is None:
            return None
        return self._step.read_field(part.keys_layer, part.keys.name, run.requests[0])[: run.start]

    def _save(self, part: Stateful, run: _Run, state: State, tokens: int) -> None:
        for tensor in state.values():
            self._stored(tensor)
        for index, request in enumerate(run.requests):
            own = {name: tensor[index] for name, tensor in state.items()}
            self._step.set_state(part.state_layer, request, own, tokens=tokens)


def cut_off(parts: Sequence[Stateful], tokens: int, device: torch.device) -> list[Override]:
    """Makes each token a sequence of its own in these modules, so that they carry nothing between tokens."""
    each_alone = torch.arange(tokens, device=device)[:, None]

    def forward(part: Stateful, /, *args: Any, **kwargs: Any) -> Any:
        output = part.call(_select(part.call.named(args, kwargs), tokens, each_alone, seen=1), None)
        return _joined(part, [(each_alone, output)], tokens)

    return [(part.module, "forward", functools.partial(forward, part)) for part in parts]


def _select(arguments: Arguments, total: int, tokens: torch.Tensor, seen: int) -> Arguments:
    """A call's arguments for `tokens` [sequences, count] alone. Each sequence then has `seen` tokens."""

    def select(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:2] == (1, total):
            return tensor[0, tokens]
        if tensor.shape == (1, total + 1) and tensor.dtype == torch.int64:  # an indexer's running count of tokens
            return torch.arange(seen + 1, device=tensor.device).repeat(len(tokens), 1)
        return tensor

    selected: Arguments = tree_map_only(torch.Tensor, select, arguments)
    return selected


def _joined(part: Stateful, outputs: list[tuple[torch.Tensor, Any]], total: int) -> Any:
    """The module's output for the whole step, from those for some of its tokens."""

    def join(pieces: list[torch.Tensor]) -> torch.Tensor:
        whole = pieces[0].new_empty(total, *pieces[0].shape[2:])
        for (tokens, _), piece in zip(outputs, pieces, strict=True):
            whole[tokens] = piece
        return whole[None]

    if part.per_token is None:
        return join([output for _, output in outputs])
    return tuple(
        join([output[index] for _, output in outputs]) if wanted else None
        for index, wanted in enumerate(part.per_token)
    )


def find_stateful(runner: ModelRunner, attention: Sequence[tuple[Any, int]]) -> list[Stateful]:
    """`attention` has, for each call of attention, its module and the pool's layer that holds its keys."""
    attending = {module for module, _ in attention}
    candidates = [
        module
        for module in runner.model.modules()
        if attending.isdisjoint(module.modules()) and _takes_cache(module)  # the cheaper test comes first
    ]
    found = _watch(runner, candidates, attention) if candidates else []
    inner = {child for part in found for child in part.module.modules() if child is not part.module}
    if any(part.module in inner for part in found):  # the outer module's cache then serves those inside it too
        found = _watch(runner, [part.module for part in found if part.module not in inner], attention)
    return found


def _takes_cache(module: torch.nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.") and Caller(module).cache_keyword is not None


def _watch(runner: ModelRunner, modules: list[Any], attention: Sequence[tuple[Any, int]]) -> list[Stateful]:
    found: list[Stateful] = []
    depth, attended = runner.config.num_hidden_layers, 0

    def attend(call: Call) -> torch.Tensor:
        nonlocal attended
        attended += 1
        return token_local(call)

    def forward(module: Any, call: Caller, /, *args: Any, **kwargs: Any) -> Any:
        arguments, cache = call.named(args, kwargs), StateCache(depth)
        output = call(arguments, cache)
        state, keys = cache.read_state(), cache.keys
        if not state and keys is None:
            return output
        if any(part.module is module for part in found):
            raise UnsupportedError("a module with recurrent state runs twice in one forward pass")
        # An indexer's keys go with those of the attention that it chooses for.
        keys_layer = attention[min(attended, len(attention) - 1)][1]
        earlier = sum(part.keys is not None and part.keys_layer == keys_layer for part in found)
        name = f"indexer_{earlier}" if earlier else "indexer"
        part = Stateful(
            module,
            call,
            depth,
            per_token=None if isinstance(output, torch.Tensor) else tuple(map(_is_per_token, output)),
            state=tuple(Field(name, each.dtype, tuple(each.shape[1:]), per="sequence") for name, each in state.items()),
            state_layer=sum(bool(part.state) for part in found),
            keys=None if keys is None else Field(name, keys.dtype, tuple(keys.shape[1:]), per="token"),
            keys_layer=keys_layer,
            resumes_singly=keys is None and _ignores_state(call, arguments, depth, state),
        )
        found.append(part)
        return output

    overrides = [(module, "forward", functools.partial(forward, module, Caller(module))) for module in modules]
    runner.logits(runner.trial_tokens(_TOKENS), range(_TOKENS), attend, only=[0], overrides=overrides)
    return found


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
