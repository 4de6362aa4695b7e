"""Every kernel compiles for each chip, within its registers and shared memory."""

import itertools
import re

import pytest
import torch

import hal
from hal_backends.cuda._kernels import Kernel
from hal_backends.cuda._nvrtc import compile_kernel
from tests.gpu.offline import compile_step, compiling_backend, cubin_resources, cuobjdump

pytestmark = pytest.mark.full

# From the vendors' manuals, and not from the tables under test.
SHARED_KIB = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64}
OTHER_SHARED_KIB = {"sm_89": 99, "gfx1201": 64}
EVERY_OPTION = {"window": 1000, "softcap": 30.0, "sinks": True, "alibi": True}


def grouped(head_dim, dtype="bfloat16", **options):
    return hal.CacheSpec(**{"num_kv_heads": 8, "head_dim": head_dim, "dtype": dtype} | options)


def mla(dtype="bfloat16"):
    return hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype=dtype)


def compiled(arch, spec, dtype=torch.bfloat16, only=None, **attention):
    backend = compiling_backend(arch)
    attention = hal.AttentionSpec(**{"num_heads": 128 if spec.latent_dim else 32, "scale": 0.1} | attention)
    # Above 2 GiB, AMD's compiler cannot use 32-bit offsets, and needs more registers.
    blocks = 2**31 // backend.allocate(spec, 1).key.nbytes + 1
    kernels = compile_step(backend, spec, attention, dtype=dtype, only=only, num_blocks=blocks)
    for kernel in kernels:
        assert kernel.shared_bytes <= (SHARED_KIB | OTHER_SHARED_KIB)[arch] << 10, kernel.name
    return kernels


def assert_fast(kernels):
    assert {kernel.name: kernel.spilled for kernel in kernels if kernel.spilled} == {}
    attending = [kernel for kernel in kernels if kernel.name == "attend"]
    assert len(attending) == 2
    for kernel in attending:
        assert kernel.uses_matrix_instructions
        assert re.search(r"cp\.async.*, 0x10|ld\.global\S*\.v4\.b32|load_dwordx4|load_b128", kernel.assembly)


@pytest.mark.parametrize("spec", [grouped(64, "float16"), grouped(128), mla()], ids=["64", "128", "mla"])
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_common_heads_use_matrix_instructions_and_spill_nothing(arch, spec):
    kernels = compiled(arch, spec)
    assert {kernel.name for kernel in kernels} == {"write", "read", "attend", "merge", "score"}
    assert_fast(kernels)


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_so_does_the_chips_own_8_bit_cache(arch):
    fp8 = compiling_backend(arch).chip.fp8
    assert_fast(compiled(arch, grouped(128, fp8[0] if fp8 else "int8"), only=("write", "read", "attend")))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_every_option_compiles(arch):
    spec = grouped(128, "int4", per_head=True)
    assert len(compiled(arch, spec, torch.float16, **EVERY_OPTION)) == 6
    # Strides and sizes of 1 become constants, which is a path of its own in the compiler.
    spec = grouped(13, "int8", num_kv_heads=1, block_size=1)
    assert len(compiled(arch, spec, torch.float32, num_heads=1, causal=False)) == 6


@pytest.mark.parametrize("spec", [grouped(256), mla(), mla("float32")], ids=["256", "mla", "mla-float32"])
@pytest.mark.parametrize("arch", OTHER_SHARED_KIB)
def test_wide_heads_fit_the_chips_with_least_shared_memory(arch, spec):
    assert compiled(arch, spec, only=("attend",))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_cuda_cpp_loads_16_bytes_and_spills_nothing(arch):
    kernels = [Kernel("write")]
    for query, cache, width in itertools.product((1, 2), (None, 3, 4, 5), (64, 128)):
        if (arch, cache) != ("sm_80", 3):
            kernels.append(Kernel("decode", (f"QUERY={query}", f"CACHE={cache or query}", f"WIDTH={width}")))
    for kernel in kernels:
        _, stack, shared = cubin_resources(compile_kernel(kernel, arch))
        assert (stack, shared <= 48 << 10) == (0, True), kernel
    for kernel in kernels[:2]:
        assembly = cuobjdump(compile_kernel(kernel, arch), "-sass")
        assert re.search(r"LDG\.E\S*\.128\b", assembly)
        assert ("HMMA" in assembly) == (kernel.name == "decode")
