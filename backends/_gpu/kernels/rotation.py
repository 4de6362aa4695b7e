"""The transform of a rotated cache, as clause 5.6 of the contract defines it, in float32 and with no table.

Within a *piece* of neighbouring columns, it is a Walsh-Hadamard transform, which butterflies compute. Between pieces,
it is a weighted sum. A row of 64 or 128 is one piece.
"""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.records import STEP_TOKENS
from hal_backends._gpu.kernels.rows import copied_width, token_rows


@triton.constexpr_function
def _twos(number: int) -> int:
    """How many times 2 divides it."""
    return (number & -number).bit_length() - 1


@triton.jit
def _signs(channel: tl.tensor) -> tl.tensor:
    bits = (channel + 1).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return tl.where(bits >> 31 != 0, -1.0, 1.0)


@triton.jit
def _cas(steps: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    """cos(t) + sin(t) for t = 2π · steps / ODD. Chips' own sines are too rough, or take a stack."""
    # It is √2 cos(t - π/4), whose angle is folded into [0, π] as an integer, and then taken from π/2.
    angle = tl.abs((8 * steps + 3 * ODD) % (8 * ODD) - 4 * ODD)
    x = (2 * ODD - angle).to(tl.float32) * (0.7853981633974483 / ODD)
    series = tl.full(x.shape, 1.0, tl.float32)
    for term in tl.static_range(12, 0, -2):
        series = 1.0 - series * (x * x) * (1.0 / (term * (term + 1)))
    return 1.4142135623730951 * x * series


@triton.jit
def _weights(one: tl.tensor, other: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Entries of the symmetric matrix of the Hartley and the Walsh-Hadamard transform, unscaled."""
    POWER: tl.constexpr = 1 << _twos(DIM)
    parity = one & other & (POWER - 1)
    for level in tl.static_range(5):
        parity ^= parity >> (1 << level)
    weights = tl.where(parity & 1 != 0, -1.0, 1.0)
    if DIM > POWER:
        steps = (one // POWER).to(tl.int64) * (other // POWER) % (DIM // POWER)
        weights *= _cas(steps.to(tl.int32), DIM // POWER)
    return weights


@triton.jit
def _butterflies(numbers: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(numbers, [numbers.shape[0], numbers.shape[1] // (2 * APART), 2, APART])
    low, high = tl.split(tl.permute(pairs, 0, 1, 3, 2))
    return tl.reshape(tl.permute(tl.join(low + high, low - high), 0, 1, 3, 2), numbers.shape)


@triton.jit
def _load_part(
    rows: tl.tensor, live: tl.tensor, column: tl.tensor, START: tl.constexpr, END: tl.constexpr, BACK: tl.constexpr
) -> tl.tensor:
    """The turned numbers of those columns that are in [START, END), and 0 for the others."""
    DIM: tl.constexpr = END - START
    LEVELS: tl.constexpr = _twos(column.shape[0] | START | DIM)
    PIECE: tl.constexpr = 1 << LEVELS
    inside = (column >= START) & (column < END)
    channel, within = tl.where(inside, column - START, 0), tl.arange(0, column.shape[0]) % PIECE
    numbers = tl.zeros([rows.shape[0], column.shape[0]], tl.float32)
    for piece in range(DIM // PIECE):
        factors = _weights(channel, piece * PIECE, DIM) * DIM**-0.5
        if not BACK:
            factors *= _signs(piece * PIECE + within)
        given = tl.load(rows[:, None] + (START + piece * PIECE + within)[None, :], mask=live[:, None], other=0.0)
        numbers += given.to(tl.float32) * factors[None, :]
    for level in tl.static_range(LEVELS):
        numbers = _butterflies(numbers, 1 << level)
    if BACK:
        numbers *= _signs(channel)[None, :]
    return tl.where(inside[None, :], numbers, 0.0)


@triton.jit
def load_turned(rows: tl.tensor, live: tl.tensor, first: tl.tensor, S: tl.constexpr, BACK: tl.constexpr) -> tl.tensor:
    """As `load_columns`, of the rows as they are after the rotation, or after its inverse."""
    WIDTH: tl.constexpr = copied_width(S.dim)
    numbers = tl.zeros([rows.shape[0], WIDTH], tl.float32)
    for part in tl.static_range(len(S.turned)):
        if len(S.turned) == 1 or (first < S.turned[part][1] and first + WIDTH > S.turned[part][0]):
            numbers += _load_part(rows, live, first + tl.arange(0, WIDTH), S.turned[part][0], S.turned[part][1], BACK)
    return numbers


@triton.jit(do_not_specialize=["tokens"])
def turn(
    source: tl.tuple,
    target: tl.tuple,
    work: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    S: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """A program takes ROWS of the (token, head) rows. With `work`, only the rows that its step computed count."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // heads, row % heads
    if work is not None:
        computed = tl.load(work + STEP_TOKENS)
        tokens = tl.where(computed > tokens, 0, computed)
    live, targets = token < tokens, token_rows(target, token, head)
    for first in range(0, S.dim, copied_width(S.dim)):
        numbers = load_turned(token_rows(source, token, head), live, first, S, BACK)
        column = (first + tl.arange(0, numbers.shape[1]))[None, :]
        tl.store(targets[:, None] + column, numbers.to(targets.dtype.element_ty), mask=live[:, None] & (column < S.dim))
