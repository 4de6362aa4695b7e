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
from tests.backends.gpu.support import triton_alone


@dataclass
class Compiled:
    name: str
    registers: int
    spilled: int
    shared_bytes: int
    assembly: str
    ir: str
    """Triton's own, after pipelining."""

    @property
    def uses_matrix_instructions(self):
        return bool(re.search(r"mma\.sync|wgmma\.|tcgen05\.mma|v_mfma_|v_wmma_|HMMA", self.assembly))

    @property
    def prefetching(self):
        """For each loop over keys, whether it leaves later keys in flight while it waits for its own."""
        loops = [loop for loop in re.findall(r"scf\.for.*?scf\.yield", self.ir, re.DOTALL) if "math.exp2" in loop]
        waits = [re.findall(r"async_wait.*num = (\d+)", loop) for loop in loops]
        return [bool(counts) and "0" not in counts for counts in waits]

    @property
    def fuses_the_softmaxs_subtraction(self):
        """Whether a difference of logits is a fused multiply-add, or a subtraction that ptxas may fuse.

        The difference is the operand of the product, or multiply-add, whose result an exponential takes.
        """
        fused, product = (
            r"(?:fma\.rn|sub|add)\.f32|v_fma\w*_f32\w*",
            r"(?:fma|mul)(?:\.rn)?\.f32|v_(?:fma|mul)\w*_f32\w*",
        )
        made_by_fusion, made_from_fusion = set(), set()
        for operation, target, operands in re.findall(r"^\s*([\w.]+)[ \t]+([%\w]+), (.*)", self.assembly, re.MULTILINE):
            factors = set(re.findall(r"[%\w]+", operands)[:2])
            if operation.startswith(("ex2.", "v_exp_f32")) and factors & made_from_fusion:
                return True
            tainted = re.fullmatch(product, operation) and factors & made_by_fusion
            (made_from_fusion.add if tainted else made_from_fusion.discard)(target)
            (made_by_fusion.add if re.fullmatch(fused, operation) else made_by_fusion.discard)(target)
        return False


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
        self.compiled.append(
            Compiled(kernel.__name__, registers, spilled, binary.metadata.shared, assembly, binary.asm["ttgir"])
        )


def compiling_backend(arch):
    backend = triton_alone("cuda" if arch.startswith("sm_") else "rocm", arch)
    backend.runtime = Compiler(arch)
    return backend


def compile_step(
    backend, spec, attention, q_lens=(1, 256), dtype=torch.bfloat16, only=None, num_blocks=64, mask_dtype=torch.bool
):
    """The kernels of a write, a read, and a step with key scores, or of `select` if `only` names its kernels."""
    backend.runtime.compiled, backend.runtime.only = [], only
    dtype = spec.storage_dtype if spec.verbatim else dtype
    layer, heads = backend.allocate(spec, num_blocks), spec.num_kv_heads
    lists = (heads,) if spec.per_head else ()
    slots = torch.zeros((2, *lists), dtype=torch.int64)
    key, value = (torch.empty(2, heads, dim, dtype=dtype) for dim in (spec.head_dim, spec.value_dim))
    backend.write(layer, key, None if spec.latent_dim else value, slots)
    backend.read(layer, slots)
    shape = len(q_lens), *lists
    ranges = [[0, 1024]] * sum(q_lens) if attention.key_ranges else None
    meta = hal.ForwardMeta(
        torch.zeros((*shape, 1024), dtype=torch.int32),
        torch.full(shape, 1024),
        q_lens,
        key_ranges=ranges,
        max_kv_len=1024 if only and "settle" in only else None,
    )
    q = torch.empty(sum(q_lens), attention.num_heads, spec.head_dim, dtype=dtype)
    options = {"scores": torch.empty(len(q_lens), heads, 1024), "score_queries": torch.ones(len(q), dtype=torch.bool)}
    for name, wanted in (("sinks", attention.sinks), ("alibi_slopes", attention.alibi)):
        if wanted:
            options[name] = torch.empty(attention.num_heads)
    if attention.mask:
        options["mask"] = torch.ones(len(q), 1, 1024, dtype=mask_dtype)
    if attention.top_k:
        options["indices"] = torch.arange(attention.top_k, dtype=torch.int32).repeat(len(q), 1)
        if heads > 1:
            options["indices"] = options["indices"][:, None].expand(-1, heads, -1)
    plan = backend.plan(spec, attention, meta)
    if only and {"rate", "choose"} & set(only):
        plan.select(q, layer, torch.empty(q.shape[:2]), mask=options.get("mask"))
    else:
        plan.run(q, layer, **options)
    return backend.runtime.compiled


def load_batches(sass):
    """The sizes of the batches in which a turn of the decode loop sends its 16-byte loads.

    A batch ends when an instruction needs what one of its loads brings. The loop begins at the first shuffle.
    """
    batches, pending = [0], set()
    for instruction in re.findall(r"/\*[0-9a-f]{4}\*/(.*);", sass[sass.index("SHFL") : sass.index("MUFU.EX2")]):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction)]
        if pending.intersection(registers):
            batches, pending = [*batches, 0], set()
        if re.search(r"LDG\.E\S*\.128", instruction):
            batches[-1] += 1
            pending.update(range(registers[0], registers[0] + 4))
    return [size for size in batches if size]
