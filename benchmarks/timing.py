"""Timing by turns. A shared machine's speed drifts, so contenders alternate, and a ratio is taken within a turn.

A benchmark prints rows of a Markdown table, which benchmarks/figures.py puts into the manual. So a contender's name is
the text of its cell. All else, such as the times themselves, goes to standard error.
"""

import statistics
import sys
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


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def multiple(value: float) -> str:
    return f"{value:.{2 if value < 2 else 1 if value < 10 else 0}f}×"


def show_speed(turns: Turns, *names: str) -> None:
    """The first contender's speed as a multiple of each other's. `names` picks some of them."""
    ours, *others = names or turns
    _show(turns, ours, {other: ratio(turns, other, ours) for other in others}, "speed")


def show_time(turns: Turns, *names: str) -> None:
    """The same for its time, which suits a cost."""
    ours, *others = names or turns
    _show(turns, ours, {other: ratio(turns, ours, other) for other in others}, "time")


def _show(turns: Turns, ours: str, ratios: dict[str, float], unit: str) -> None:
    note("; ".join(f"{name}: {statistics.median(turns[name]) * 1e3:.4g} ms" for name in (ours, *ratios)))
    form, of = ("{:.1%}".format, "of the") if max(ratios.values()) < 0.1 else (multiple, "the")
    row(ours, ", and ".join(ratios), f"{' and '.join(map(form, ratios.values()))} {of} {unit}")


def run_named(*measures: Callable[..., None]) -> None:
    """A benchmark's command line: a measure's name and its arguments, or nothing for every measure."""
    by_name, (name, *arguments) = {each.__name__: each for each in measures}, sys.argv[1:] or [None]
    if name is not None and name not in by_name:
        sys.exit(f"{sys.modules['__main__'].__doc__}\nThe measures are {', '.join(by_name)}.")
    for measure in [by_name[name]] if name else measures:
        measure(*arguments)
