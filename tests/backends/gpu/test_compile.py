"""Every kernel compiles for each chip, within its registers and shared memory.

xpu is left out, because stock Triton has no target for it.
"""

import dataclasses
import itertools
import re

import pytest
import torch

import hal
from hal_backends._gpu.runtime import COMPILER_OPTIONS
from hal_backends._gpu.tiles import Setting
from hal_backends.cuda._launches import Program, decode_program
from hal_backends.cuda._nvrtc import compile_program
from tests.backends.gpu.offline import compile_step, compiling_backend, cubin_resources, cuobjdump, load_batches

pytestmark = pytest.mark.full

# From the vendors' manuals, and not from the tables under test.
SHARED_KIB = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64}
OTHER_SHARED_KIB = {"sm_89": 99, "gfx1201": 64}
QUANTISED = "float8_e4m3fn", "float8_e5m2", "int8"
EVERY_OPTION = {"window": 1000, "softcap": 30.0, "sinks": True, "alibi": True}


def grouped(head_dim, dtype="bfloat16", **options):
    return hal.CacheSpec(**{"num_kv_heads": 8, "head_dim": head_dim, "dtype": dtype} | options)


def mla(dtype="bfloat16"):
    return hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype=dtype)


def compiled(arch, spec, dtype=torch.bfloat16, only=None, mask_dtype=torch.bool, q_lens=(1, 256), **attention):
    backend = compiling_backend(arch)
    attention = hal.AttentionSpec(**{"num_heads": 128 if spec.latent_dim else 32, "scale": 0.1} | attention)
    # Above 2 GiB, AMD's compiler cannot use 32-bit offsets, and needs more registers.
    blocks = 2**31 // backend.allocate(spec, 1).key.nbytes + 1
    kernels = compile_step(backend, spec, attention, q_lens, dtype, only, blocks, mask_dtype)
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
    for kernel in kernels:
        if kernel.name == "attend":
            assert not kernel.fuses_the_softmaxs_subtraction
            assert not arch.startswith("sm_") or kernel.prefetching[0]
            assert "wgmma" in kernel.assembly or not (arch == "sm_90" and spec.latent_dim)


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_so_does_the_chips_own_8_bit_cache(arch):
    fp8 = compiling_backend(arch).chip.fp8
    assert_fast(compiled(arch, grouped(128, fp8[0] if fp8 else "int8"), only=("write", "read", "attend")))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_grouped_formats_are_loaded_in_words_and_spill_nothing(arch):
    """Rows of 72 and 68 bytes are not aligned to 16, which is all that Triton would find out for itself."""
    kernels = compiled(arch, grouped(128, "nvfp4", value_dtype="mxfp4"), only=("attend",))
    kernels += compiled(arch, mla("fp8_ds_mla"), only=("attend",), top_k=1024)
    for kernel in kernels:
        assert (kernel.spilled, kernel.uses_matrix_instructions) == (0, True)
        byte_loads = re.findall(r"ld\.global\S*\.b8|(?:global|buffer)_load_u(?:byte|8)", kernel.assembly)
        assert len(byte_loads) <= 8  # a few are for scales


@pytest.mark.parametrize(
    ("arch", "spec", "dtype"),
    [
        ("sm_80", grouped(96, "float8_e4m3fnuz", value_dtype="int4", scales="token", rotate=True), torch.float16),
        ("gfx942", grouped(64, "mxfp4", value_dtype="nvfp4", rotate=True), torch.float16),
        ("sm_90", mla("fp8_ds_mla"), torch.bfloat16),
    ],
)
def test_every_option_of_a_format_compiles(arch, spec, dtype):
    kernels = compiled(arch, spec, dtype, only=("write", "read", "turn", "attend"))
    assert {kernel.name: kernel.spilled for kernel in kernels if kernel.spilled} == {}
    assert ("turn" in [kernel.name for kernel in kernels]) == spec.rotate


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_every_option_compiles(arch):
    spec = grouped(128, "int4", per_head=True)
    assert len(compiled(arch, spec, torch.float16, **EVERY_OPTION, chunk=512, key_ranges=True, mask=True)) == 6
    # Strides and sizes of 1 become constants, which is a path of its own in the compiler.
    spec = grouped(13, "int8", num_kv_heads=1, block_size=1)
    assert len(compiled(arch, spec, torch.float32, num_heads=1, causal=False)) == 6
    assert (
        len(compiled(arch, spec, only=("attend", "score", "settle"), top_k=1, mask=True, mask_dtype=torch.float32)) == 4
    )


RULES = {
    "intervals": (grouped(128), {"chunk": 512, "key_ranges": True}),
    "bool-mask": (grouped(128), {"mask": True}),
    "float-mask": (grouped(128), {"mask": True, "mask_dtype": torch.float32}),
    "top-k": (mla(), {"top_k": 1024}),
}


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_rule_keeps_the_matrix_instructions_and_spills_nothing(arch, rules):
    spec, options = RULES[rules]
    for kernel in compiled(arch, spec, only=("attend",), **options):
        assert (kernel.spilled, kernel.uses_matrix_instructions) == (0, True)
        assert arch != "sm_90" or set(kernel.prefetching) == {True}


def index_keys(dtype, **options):
    return hal.CacheSpec.mla(latent_dim=128, rope_dim=0, dtype=dtype, **options)


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_select_uses_matrix_instructions_and_spills_nothing(arch):
    """A single query takes both rounds of `choose`, which is compiled for one chip of each family."""
    spec = index_keys("float8_e4m3fn", scales="token")
    names = ("rate", "choose", "choose") if arch in ("sm_90", "gfx942", "gfx1100") else ("rate",)
    kernels = compiled(arch, spec, only=names, q_lens=[1], num_heads=64, top_k=16)
    assert [(kernel.name, kernel.spilled) for kernel in kernels] == [(name, 0) for name in names]
    assert kernels[0].uses_matrix_instructions
    assert not arch.startswith("sm_") or re.search(r"async_copy.*x128x!tt.ptr", kernels[0].ir)  # keys are prefetched
    assert not re.search(r"ld\.global\S*\.b8|load_u(?:byte|8)", kernels[0].assembly)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_every_option_of_select_and_indices_for_each_head_compile(arch):
    rules = {"window": 1000, "chunk": 512, "key_ranges": True, "mask": True, "mask_dtype": torch.float32}
    kernels = compiled(arch, index_keys("mxfp4", rotate=True), only=("rate", "choose"), num_heads=130, top_k=9, **rules)
    kernels += compiled(arch, grouped(64), only=("attend",), top_k=9)
    assert [(kernel.name, kernel.spilled) for kernel in kernels] == [("rate", 0), ("choose", 0), ("attend", 0)]


def test_the_checks_notice_three_stages_and_fusion(monkeypatch):
    monkeypatch.setitem(COMPILER_OPTIONS, "enable_fp_fusion", True)
    backend = compiling_backend("sm_90")
    backend.chip = dataclasses.replace(backend.chip, wide=Setting(64, 32, 4, 3))
    [kernel] = compile_step(backend, grouped(64), hal.AttentionSpec(num_heads=32), q_lens=[64], only=("attend",))
    assert (kernel.prefetching[0], kernel.fuses_the_softmaxs_subtraction) == (False, True)


@pytest.mark.parametrize("spec", [grouped(256), mla(), mla("float32")], ids=["256", "mla", "mla-float32"])
@pytest.mark.parametrize("arch", OTHER_SHARED_KIB)
def test_wide_heads_fit_the_chips_with_least_shared_memory(arch, spec):
    assert compiled(arch, spec, only=("attend",))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_cuda_cpp_loads_16_bytes_in_one_batch_and_spills_nothing(arch):
    programs = [Program("write")]
    for query, cache, width in itertools.product(("float16", "bfloat16"), (None, *QUANTISED), (64, 128)):
        if (arch, cache) != ("sm_80", "float8_e4m3fn"):
            programs.append(decode_program(getattr(torch, query), cache or query, width))
    for program in programs:
        _, stack, shared = cubin_resources(compile_program(program, arch))
        assert (stack, shared <= 48 << 10) == (0, True), program
    write, decode = (
        cuobjdump(compile_program(program, arch), "-sass")
        for program in (programs[0], decode_program(torch.bfloat16, "bfloat16", 128))
    )
    assert re.search(r"LDG\.E\S*\.128\b", write)
    assert ("HMMA" in write, "HMMA" in decode) == (False, True)
    assert load_batches(decode) == [16]
