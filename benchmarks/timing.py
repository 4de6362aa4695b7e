"""Timing by turns. A shared machine's speed drifts, so contenders alternate, and a ratio is taken within a turn."""

import statistics
import time
from collections.abc import Callable

Turns = dict[str, list[float]]


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def take_turns(calls: dict[str, Callable[[], object]], turns: int = 9, repeats: int = 1) -> Turns:
    """Each call's seconds in each turn, after one turn to warm up."""
    rounds = [{name: seconds(call, repeats) for name, call in calls.items()} for _ in range(turns + 1)][1:]
    return {name: [each[name] for each in rounds] for name in calls}


def ratio(turns: Turns, top: str, bottom: str) -> float:
    return statistics.median(a / b for a, b in zip(turns[top], turns[bottom], strict=True))


def show(turns: Turns, title: str, top: str, bottom: str) -> None:
    first, second = (f"{name} {statistics.median(turns[name]) * 1e3:.4g} ms" for name in (top, bottom))
    print(f"{title}: {first} / {second} = {ratio(turns, top, bottom):.3g}", flush=True)
