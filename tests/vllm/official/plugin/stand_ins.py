"""A vLLM plugin that lets the official wheel, built for CUDA, run on a CPU, and counts our kernels' calls."""

import gc
import os

import torch
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from hal_backends.cpu import CpuBackend
from hal_backends.cpu._kernel import NativeKernel


def register():
    if not hasattr(torch.ops._C, "greedy_argmax"):  # a build for CPUs has its own
        stand_in_for_native_calls()
    save_time()
    count_calls(CpuBackend, "store", "store")
    count_calls(NativeKernel, "run", "attend")


def stand_in_for_native_calls():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    if HAS_TRITON:
        return
    from vllm.utils import cpu_triton_utils

    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    torch.ops._C.fused_gumbel_argmax = lambda logits, seeds: logits.argmax(-1)  # only a warm-up samples
    cpu_triton_utils._compute_slot_mapping_kernel_impl = compute_slots


def compute_slots(tokens, _most_tokens, query_starts, positions, tables, _stride, slots, block_size, *_):
    sequences, positions = torch.repeat_interleave(query_starts.diff()), positions[:tokens]
    slots[:tokens] = tables[sequences, positions // block_size] * block_size + positions % block_size


def save_time():
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # or each architecture costs a new interpreter
    type(current_platform).simple_compile_backend = "eager"  # or the sampler's helpers are compiled to C++
    gc.collect = lambda *_: 0  # vLLM collects several times as an engine starts and stops, for a second each


def count_calls(owner, name, label):
    """Each call adds a line to a file, so that those of a server's processes count too."""
    method = getattr(owner, name)

    def counted(*arguments):
        with open(os.environ["KERNEL_CALLS"], "a") as calls:
            print(label, file=calls)
        return method(*arguments)

    setattr(owner, name, counted)
