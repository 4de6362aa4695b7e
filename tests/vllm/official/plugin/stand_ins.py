"""A vLLM plugin that lets the official wheel, built for CUDA, run on a CPU, and counts our kernels' calls."""

import dataclasses
import gc
import os

import torch
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from hal_backends.cpu import _native


def register():
    if not hasattr(torch.ops._C, "greedy_argmax"):  # a build for CPUs has its own
        stand_in_for_native_calls()
    if HAS_TRITON:
        keep_masks_boolean()
    save_time()
    count_calls(_native.Layer, "copy_rows", lambda _, inward, *rest: ["store"] * inward)
    count_calls(_native.Plan, "run", lambda *_: ["attend"])
    count_calls(_native.Shortcut, "run", lambda out, *x: [] if out is None else ["attend"] + ["store"] * bool(x[3]))
    count_calls(_native.Shortcut, "run_uncached", lambda out, *_: ["attend"] * (out is not None))


def stand_in_for_native_calls():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.mamba_chunk_scan_fwd_cpu = scan
    torch.ops._C.selective_state_update_cpu = scan_one
    torch.ops._C.causal_conv1d_update_cpu_vec = convolve_one
    if HAS_TRITON:
        return
    from vllm.utils import cpu_triton_utils

    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    torch.ops._C.fused_gumbel_argmax = lambda logits, seeds: logits.argmax(-1)  # only a warm-up samples
    cpu_triton_utils._compute_slot_mapping_kernel_impl = compute_slots


def compute_slots(tokens, _most_tokens, query_starts, positions, tables, _stride, slots, block_size, *_):
    sequences, positions = torch.repeat_interleave(query_starts.diff()), positions[:tokens]
    slots[:tokens] = tables[sequences, positions // block_size] * block_size + positions % block_size


def recur(state, x, dt, a, b, c, d):
    """One token of Mamba-2, in place. state: [heads, dim, n]. x: [heads, dim]. b, c: [groups, n]."""
    b, c = (each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (b, c))
    state.mul_((dt[..., None] * a).exp()).add_((dt * x)[..., None] * b)
    return (state * c).sum(-1) + d * x


def scan(out, states, x, dt, a, b, c, d, _gate, starts, chunk_states, chunk_starts):
    chunk_ends = [] if chunk_states is None else chunk_starts[1:].tolist()
    for token, sequence in enumerate(torch.repeat_interleave(starts.diff())):
        out[token] = recur(
            states[sequence], x[token], dt[token, :, None], a.view(-1, 1, 1), b[token], c[token], d[:, None]
        )
        if token + 1 in chunk_ends:
            chunk_states[chunk_ends.index(token + 1)] = states[sequence]


def scan_one(states, x, dt, a, b, c, d, _gate, dt_bias, _softplus, sources, targets, _null, out, *_):
    dt, targets = torch.nn.functional.softplus(dt + dt_bias), sources if targets is None else targets
    for token, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        states[target] = states[source]
        out[token] = recur(states[target], x[token], dt[token], a, b[token], c[token], d)


def convolve_one(x, states, weight, bias, activation, slots, *_):
    slots = slots.flatten()
    seen = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = seen[..., 1:]
    out = (seen * weight).sum(-1) + (0 if bias is None else bias)
    return torch.nn.functional.silu(out) if activation else out


def keep_masks_boolean():
    """Triton's interpreter gives a comparison of scalars their type, and then fails to use it in a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def splat(builder, kind, scalar, given=InterpreterBuilder.create_splat):
        return given(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat


def save_time():
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # or each architecture costs a new interpreter
    type(current_platform).simple_compile_backend = "eager"  # or the sampler's helpers are compiled to C++
    gc.collect = lambda *_: 0  # vLLM collects several times as an engine starts and stops, for a second each
    if HAS_TRITON:  # the interpreter spends a third of its time on a test for overflow, and then drops the result
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def count_calls(owner, name, labels):
    """Each call adds `labels(result, *arguments)` to a file, so that those of a server's processes count too."""
    method = getattr(owner, name)

    def counted(self, *arguments):
        result = method(self, *arguments)
        with open(os.environ["KERNEL_CALLS"], "a") as calls:
            print(*labels(result, *arguments), file=calls)
        return result

    setattr(owner, name, counted)
