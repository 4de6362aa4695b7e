"""Compiles what a backend would launch, for a chip that is not here, and reads the resources it takes."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import hal
from hal_backends._gpu.interpreter import Interpreter
from hal_backends._gpu.runtime import COMPILER_OPTIONS, Runtime
from tests.gpu.support import fresh_emulator


@dataclass
class Compiled:
    name: str
    registers: int
    spilled: int
    shared_bytes: int
    assembly: str

    @property
    def uses_matrix_instructions(self):
        return bool(re.search(r"mma\.sync|wgmma\.|tcgen05\.mma|v_mfma_|v_wmma_|HMMA", self.assembly))


def cuobjdump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def cubin_resources(cubin):
    """Registers, bytes of stack (where spills go), and bytes of static shared memory."""
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", cuobjdump(cubin, "-res-usage")).groups()))


class Compiler(Interpreter):
    """Takes each launch through Triton's own argument binding, and stops short of the driver."""

    copied_rows, least_keys, processors = Runtime.copied_rows, Runtime.least_keys, 100

    def __init__(self, arch):
        super().__init__(torch.device("cpu"))
        self.arch, self.compiled, self.only = arch, [], None
        if arch.startswith("sm_"):
            self.target = GPUTarget("cuda", int(arch[3:]), 32)
        else:
            self.target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)

    def launch(self, kernel, grid, args, options):
        if self.only and kernel.__name__ not in self.only:
            return
        driver = SimpleNamespace(
            get_current_device=lambda: self.arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: self.target,
        )
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            binary = kernel.warmup(*args, grid=grid, **options, **COMPILER_OPTIONS)
        if self.target.backend == "cuda":
            assembly, (registers, spilled, _) = binary.asm["ptx"], cubin_resources(binary.asm["cubin"])
        else:
            assembly = binary.asm["amdgcn"]
            registers, spilled, scratch = (
                int(re.search(rf"\.{field}:\s+(\d+)", assembly)[1])
                for field in ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
            )
            spilled = max(spilled, scratch)
        self.compiled.append(Compiled(kernel.__name__, registers, spilled, binary.metadata.shared, assembly))


def compiling_backend(arch):
    backend = fresh_emulator("cuda" if arch.startswith("sm_") else "rocm", arch)
    backend.runtime, backend.launcher = Compiler(arch), "only Triton is compiled here"
    return backend


def compile_step(backend, spec, attention, q_lens=(1, 256), dtype=torch.bfloat16, only=None, num_blocks=64):
    """The kernels of a write, a read, and a step with key scores."""
    backend.runtime.compiled, backend.runtime.only = [], only
    dtype = dtype if spec.scale_kind else spec.storage_dtype
    layer, heads = backend.allocate(spec, num_blocks), spec.num_kv_heads
    lists = (heads,) if spec.per_head else ()
    slots = torch.zeros((2, *lists), dtype=torch.int64)
    key, value = (torch.empty(2, heads, dim, dtype=dtype) for dim in (spec.head_dim, spec.value_dim))
    backend.write(layer, key, None if spec.latent_dim else value, slots)
    backend.read(layer, slots)
    shape = len(q_lens), *lists
    meta = hal.ForwardMeta(torch.zeros((*shape, 1024), dtype=torch.int32), torch.full(shape, 1024), q_lens)
    q = torch.empty(sum(q_lens), attention.num_heads, spec.head_dim, dtype=dtype)
    options = {"scores": torch.empty(len(q_lens), heads, 1024), "score_queries": torch.ones(len(q), dtype=torch.bool)}
    for name, wanted in (("sinks", attention.sinks), ("alibi_slopes", attention.alibi)):
        if wanted:
            options[name] = torch.empty(attention.num_heads)
    backend.plan(spec, attention, meta).run(q, layer, **options)
    return backend.runtime.compiled
