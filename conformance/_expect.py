"""Checks that raise a Violation, with the values that differ."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

import hal
from hal_conformance._clauses import Clause, Violation
from hal_conformance._formats import bits


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def equal(clause: Clause, what: str, expected: object, actual: object) -> None:
    if isinstance(actual, torch.Tensor) or expected != actual:
        raise Violation(clause, what, expected, actual)


def tensor(
    clause: Clause, what: str, actual: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    wanted = f"{dtype} {tuple(shape)} on {device}"
    if not isinstance(actual, torch.Tensor):
        raise Violation(clause, what, wanted, type(actual).__name__)
    equal(clause, what, wanted, f"{actual.dtype} {tuple(actual.shape)} on {actual.device}")
    return actual


def pair(clause: Clause, what: str, actual: object) -> tuple[object, object]:
    if not isinstance(actual, tuple) or len(actual) != 2:
        raise Violation(clause, what, "a tuple of two", type(actual).__name__)
    return actual


def close(
    clause: Clause, what: str, expected: torch.Tensor | float, actual: torch.Tensor, tolerance: torch.Tensor | float = 0
) -> None:
    """Checks that `actual` is within the tolerance. NaN matches only NaN, and an infinity only itself."""
    got = actual.detach().cpu().double()
    want, room = (torch.as_tensor(x, dtype=torch.float64).expand_as(got) for x in (expected, tolerance))
    error = (got - want).abs()
    if not error.numel() or (error - room).max() <= 0:
        return
    wrong = ~(((error <= room) & want.isfinite()) | (got == want) | (got.isnan() & want.isnan()))
    if wrong.any():
        excess = ((error - room).nan_to_num(nan=math.inf) + 1).masked_fill(~wrong, 0)
        at = tuple(map(int, torch.unravel_index(excess.argmax(), got.shape)))
        margin = f" +- {room[at]:.2g}" if room[at] > 0 else ""
        where = f"{what} at {list(at)} ({int(wrong.sum())} of {wrong.numel()} elements are wrong)"
        raise Violation(clause, where, f"{want[at]:.9g}{margin}", f"{got[at]:.9g}")


def same_bits(clause: Clause, what: str, expected: torch.Tensor, actual: torch.Tensor) -> None:
    equal(clause, f"{what}: shape and dtype", (expected.shape, expected.dtype), (actual.shape, actual.dtype))
    want, got = bits(expected), bits(actual).to(expected.device)
    if not torch.equal(want, got):
        wrong = (want != got).nonzero()
        at, mask = tuple(wrong[0].tolist()), (1 << 8 * want.element_size()) - 1
        shown = (f"{x[at].item()} (bits {int(bits(x)[at]) & mask:#x})" for x in (expected, actual))
        raise Violation(clause, f"{what} at {list(at)} ({len(wrong)} of {want.numel()} elements differ)", *shown)


@contextlib.contextmanager
def unchanged(clause: Clause, **tensors: object) -> Iterator[None]:
    """The tensors among the arguments hold the same bits after the block as before."""
    kept = {name: (x, x.detach().clone()) for name, x in tensors.items() if isinstance(x, torch.Tensor)}
    yield
    for name, (now, before) in kept.items():
        same_bits(clause, f"{name} was changed", before, now)


def refused(clause: Clause, what: str, call: Callable[[], object]) -> None:
    try:
        call()
    except hal.HalError as error:
        if not str(error).strip():
            raise Violation(clause, what, "a HalError that names the cause", "an empty message") from None
    except Violation:
        raise
    except Exception as error:
        raise Violation(clause, what, "a HalError", summary(error)) from error
    else:
        raise Violation(clause, what, "a HalError", "it was accepted")
