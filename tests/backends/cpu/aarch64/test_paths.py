"""The aarch64 kernels under qemu, against the conformance suite's float64 answers."""

import json
import re
import subprocess
import sys
import sysconfig

import pytest

from tests.backends.cpu.aarch64 import build

pytestmark = pytest.mark.full

# Each path runs on a model that has nothing newer, so a later instruction in it is an illegal one.
MODELS = {"neon_bf16": "max", "neon_dot": "neoverse-n1", "neon": "cortex-a72", "portable": "cortex-a72"}


@pytest.fixture(autouse=True)
def _tools():
    build.require(build.CROSS, build.QEMU)


def python(path, *arguments, program=None, forced=True):
    env = build.environment(MODELS[path], program) | {"HAL_CPU_ISA": path * forced}
    return subprocess.run([sys.executable, *arguments], env=env, cwd=build.ROOT, capture_output=True, text=True)


def sample(path, *patterns, program=None):
    done = python(path, "-P", build.HERE / "sample.py", *patterns, program=program)
    assert done.returncode == 0, done.stderr
    environment, *results = map(json.loads, done.stdout.splitlines())
    assert (environment["kernels"], environment["evidence"]) == (f"C++, {path}", "emulated")
    return environment["instruction sets"].split(", "), results


@pytest.mark.parametrize("path", MODELS)
def test_each_path_is_found_and_conforms(path):
    found, results = sample(path)
    models = list(MODELS.values())
    assert found == list(MODELS)[models.index(MODELS[path]) :]
    assert [each for each in results if each["status"] == "failed"] == []
    passed = [each["name"] for each in results if each["status"] == "passed"]
    assert len(passed) > 350
    assert all(each["name"] in passed for each in results if each["name"].startswith("grid/"))


def test_the_backends_own_quickest_tests_pass_on_every_path():
    chosen = "-k", "decodes_every_byte or depend_on_the_layout or live_key or own_fixed_scale"
    done = python(
        "neon_bf16", "-m", "pytest", "-qx", "-pno:cacheprovider", build.HERE.with_name("test_attention.py"), *chosen
    )
    assert done.returncode == 0, done.stdout


def server_with(tmp_path, path, instruction, planted):
    right = build.assembly(build.SOURCES / f"isa_{path}.cpp")
    wrong = tmp_path / right.name
    text, count = re.subn(rf"(?<=\t){instruction}(\s.*)", planted, right.read_text())
    assert count
    wrong.write_text(text)
    return build.server([wrong if each == right else each for each in build.kernel_assemblies()])


@pytest.mark.parametrize(
    ("planted", "sign"),
    [(r"fmls\1", "elements are wrong"), (".inst 0x4e829420", "Illegal instruction")],
    ids=["a wrong sign", "a later processor's SDOT"],
)
def test_a_planted_fault_fails(tmp_path, planted, sign):
    program = server_with(tmp_path, "portable", "fmla", planted)
    _, [result] = sample("portable", "grid/float32-float32", program=program)
    assert result["status"] == "failed"
    assert sign in result["message"] + result["actual"]


def test_a_path_with_a_wrong_instruction_gives_way(tmp_path):
    script = """if True:
        import torch, hal
        from hal_backends.cpu import CpuBackend
        from tests.backends.cpu.batches import make_batch
        spec = hal.CacheSpec(num_kv_heads=1, head_dim=32, dtype="bfloat16")
        batch = make_batch(spec, hal.AttentionSpec(num_heads=4), [90], [40], torch.bfloat16)
        assert torch.equal(batch.run(hal.get_backend("cpu"))[0], batch.run(CpuBackend(isa="neon_dot"))[0])
    """
    program = server_with(tmp_path, "neon_bf16", "bfmmla", r"bfdot\1")
    done = python("neon_bf16", "-c", script, program=program, forced=False)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(
        "The cpu backend does not use its neon_bf16 kernels .* differs from plain torch .*\n", done.stderr
    )


def test_a_read_past_a_tensor_faults():
    script = """if True:
        import torch, hal
        cpu = hal.get_backend("cpu")
        layer = cpu.allocate(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32"), 1)
        step = cpu.plan(layer.spec, hal.AttentionSpec(num_heads=1), hal.ForwardMeta([[0]], [1], [1]))
        step.step.block_ids.fill_(1)
        step.schedule(step.step)
        step.run(torch.ones(1, 1, 8), layer, return_lse=True)
    """
    assert "server died: Segmentation fault" in python("portable", "-c", script).stderr


def test_the_bindings_compile(tmp_path):
    # Debian's Python has a pyconfig.h for each architecture. This machine's will do.
    config = f"python{sysconfig.get_python_version()}/pyconfig.h"
    (stand_in := tmp_path / "aarch64-linux-gnu" / config).parent.mkdir(parents=True)
    stand_in.write_text(f'#include "/usr/include/{sysconfig.get_config_var("MULTIARCH")}/{config}"')
    output = "-O0", "-c", "-o", tmp_path / "module.o"
    build.output_of(build.CROSS, *build.flags(), f"-I{tmp_path}", *output, build.SOURCES / "module.cpp")


@pytest.mark.parametrize("arch", ["armv8-a+crypto", "armv8.2-a+fp16", "armv8.2-a+sve", "armv9-a"])
def test_a_paths_target_keeps_the_features_of_the_users_flags(tmp_path, arch):
    (source := tmp_path / "path.cpp").write_text("""
        #include "target.h"
        HAL_BEGIN_TARGET(HAL_ARM_BF16)
        void path(char* to, int bytes) {
          std::memset(to, 0, bytes);
          asm("sdot v0.4s, v1.16b, v2.16b; bfmmla v0.4s, v1.8h, v2.8h");
        }
    """)
    flags = f"-march={arch}", "-D_FORTIFY_SOURCE=2"  # Ubuntu's compilers fortify by default
    build.output_of(build.CROSS, *build.flags(), *flags, "-c", source, "-o", tmp_path / "path.o")
