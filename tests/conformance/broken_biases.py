"""More faults for `FAULTS`: masks, sinks and slopes that lose range or precision."""

import math

import torch

from hal_conformance._clauses import Clause
from tests.conformance.broken import fault

_CLAUSES = {"mask": Clause.MASK, "sinks": Clause.SINKS, "alibi_slopes": Clause.ALIBI}


def lossy(operand, cases, clause=None, method="attend"):
    """Registers `function(numbers, q)`, which gives what the kernel makes of a float operand over 16-bit queries.

    Over float32 queries, any case at all would show most of these.
    """

    def register(function):
        def changed(numbers, q):
            is_float = isinstance(numbers, torch.Tensor) and numbers.is_floating_point()
            return function(numbers, q).float() if is_float and q.element_size() == 2 else numbers

        def attend(self, attend, call):
            setattr(call, operand, changed(getattr(call, operand), call.q))
            attend(call)

        def run(self, run, q, layer, **options):
            return run(q, layer, **options | {operand: changed(options.get(operand), q)})

        override = attend if method == "attend" else run
        override.__name__ = f"{operand}_{function.__name__}"
        fault(clause or _CLAUSES[operand], f"bias/{cases}", method)(override)
        return function

    return register


@lossy("mask", "far-mask-float32-over-float16-*")
@lossy("sinks", "fine-sinks-float16-*")
@lossy("alibi_slopes", "far-slopes-*", Clause.LSE)
def in_float16(numbers, q):
    return numbers.to(q.dtype) if q.dtype is torch.float16 else numbers


@lossy("mask", "far-mask-offset-bfloat16-*")
@lossy("sinks", "fine-sinks-bfloat16-*")
@lossy("alibi_slopes", "far-slopes-*", Clause.LSE)
def in_bfloat16(numbers, q):
    return numbers.to(q.dtype) if q.dtype is torch.bfloat16 else numbers


@lossy("mask", "huge-mask-*")
@lossy("sinks", "huge-sinks-*")
@lossy("alibi_slopes", "huge-slopes-*")
def clamped_above(numbers, q):
    return numbers.clamp(max=1e20)


@lossy("mask", "huge-mask-*")
@lossy("sinks", "huge-sinks-*")
def clamped_below(numbers, q):
    return numbers.where(numbers.isinf(), numbers.clamp(min=-1e20))


@lossy("mask", "far-mask-*")
@lossy("sinks", "huge-sinks-*")
def taken_for_minus_infinity(numbers, q):
    return numbers.masked_fill(numbers <= -1e9, -math.inf)


@lossy("mask", "far-mask-offset-*")
def in_float16_if_it_fits(numbers, q):
    return numbers.half() if numbers.nan_to_num(neginf=0).abs().max() < 6e4 else numbers


@lossy("mask", "huge-mask-*")
def far_below_its_row_is_skipped(numbers, q):
    return numbers.masked_fill(numbers < numbers.nan_to_num(-math.inf).amax(-1, keepdim=True) - 1e4, -math.inf)


@lossy("mask", "far-mask-float64-*", method="run")
@lossy("sinks", "far-sinks-float64-*", Clause.LSE, "run")
def of_float64_in_the_queries_dtype(numbers, q):
    return numbers.to(q.dtype) if numbers.dtype is torch.float64 else numbers


@lossy("mask", "far-mask-bfloat16-over-float16-*", method="run")
@lossy("sinks", "far-sinks-bfloat16-over-float16-*", method="run")
def of_bfloat16_in_the_queries_dtype(numbers, q):
    return numbers.to(q.dtype) if numbers.dtype is torch.bfloat16 else numbers


@lossy("mask", "far-mask-float16-*", method="run")
def of_float16_hides_with_its_lowest(numbers, q):
    return numbers.masked_fill(numbers == -65504, -math.inf) if numbers.dtype is torch.float16 else numbers


@lossy("mask", "far-mask-larger-bfloat16-chunk")
def of_a_long_prefill_in_the_queries_dtype(numbers, q):
    return numbers.to(q.dtype) if len(q) > 256 else numbers


@fault(Clause.MASK, "bias/far-mask-many-float16-decode", "attend")
def mask_of_a_large_batch_in_the_queries_dtype(self, attend, call):
    if call.mask is not None and call.mask.is_floating_point() and len(self.step.q_lens) > 128:
        call.mask = call.mask.to(call.q.dtype).float()
    attend(call)


@fault(Clause.MASK, "bias/hidden-logits-*", "attend")
def bool_mask_adds_a_finite_number(self, attend, call):
    if call.mask is not None and call.mask.dtype is torch.bool:
        call.mask = torch.where(call.mask, 0.0, -1e30)
    attend(call)
