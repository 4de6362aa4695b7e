"""The compiled NEON products, on llvm-mca's models of Neoverse V1, V2 and N2."""

import os
import re

import pytest

from benchmarks import inner_loops
from tests.backends.cpu.aarch64 import build

pytestmark = pytest.mark.full

LLVM_MCA = os.environ.get("LLVM_MCA", "llvm-mca-19")
LEAST_SHARE = 0.70


def narrow(product, reader, most=6):
    """There is a loop for each number of queries in a patch."""
    return {f"{product}_rows<{reader}, {queries}>" for queries in range(1, most + 1)}


# Other formats are first decoded into L1, and then take the loops of float32 or of bfloat16.
INTEGERS = narrow("dot", "IntegerReader<int8>", 3) | narrow("dot", "IntegerReader<int4>", 3)
FLOATS = {
    *(
        name
        for kind in ("float32", "bfloat16")
        for product in ("dot", "add")
        for name in narrow(product, f"FloatReader<{kind}>")
    ),
    *(f"sum_values<FloatMath, {queries}>" for queries in range(1, 9)),
    "multiply_keys<FloatMath, 16, 1>",
    "multiply_keys<FloatMath, 8, 2>",
    "multiply_queries<FloatMath, 8>",
}
BF16 = {
    *narrow("dot", "BfdotReader<bfloat16>"),
    *narrow("add", "BfdotReader<bfloat16>"),
    *narrow("add", "BfdotPairReader"),
    *(f"WideProducts<BfmmlaMath>::{name}" for name in ("dot_keys<1>", "dot_keys<2>", "sum_blocks")),
    "multiply_queries<BfdotMath, 8>",
}
EXPECTED = {"neon": FLOATS, "neon_dot": FLOATS | INTEGERS, "neon_bf16": BF16 | INTEGERS}

# One or two queries give a vector of the cache too few multiply-adds. These loops are held to the share that they have.
BOUND_ELSEWHERE = {
    # Each multiply-add needs a load of its own, beside the query's, and three pipes load where four multiply.
    "dot_rows<FloatReader<float32>, 1>": 0.48,
    "add_rows<FloatReader<float32>, 1>": 0.48,
    "dot_rows<BfdotReader<bfloat16>, 1>": 0.48,
    "add_rows<BfdotPairReader, 1>": 0.48,
    # Unpacking a vector takes a turn in the pipes that multiply, and serves one multiply-add. That allows 1/2.
    "dot_rows<FloatReader<bfloat16>, 1>": 0.48,
    "add_rows<FloatReader<bfloat16>, 1>": 0.48,
    "add_rows<BfdotReader<bfloat16>, 1>": 0.40,
    # It serves two, which allows 2/3.
    "dot_rows<FloatReader<bfloat16>, 2>": 0.65,
    "add_rows<FloatReader<bfloat16>, 2>": 0.65,
    "add_rows<BfdotReader<bfloat16>, 2>": 0.62,
    "dot_rows<IntegerReader<int4>, 1>": 0.62,
}


@pytest.fixture(autouse=True)
def _tools():
    build.require(build.CROSS, inner_loops.ARM.objdump, LLVM_MCA)


def faults(path, folder, edit=str):
    """Those of a path's loops, after an edit of its assembly."""
    source, binary = folder / "path.s", folder / "path.o"
    source.write_text(edit(build.assembly(build.SOURCES / f"isa_{path}.cpp").read_text()))
    build.output_of(build.CROSS, "-c", source, "-o", binary)
    loops = inner_loops.product_loops(binary)
    found = {("missing", name) for name in EXPECTED[path] - {loop.function for loop in loops}}
    found |= {("spills", loop.function) for loop in loops if loop.matching(inner_loops.SPILL)}
    for cpu in inner_loops.ARM.cpus:
        for loop, share in inner_loops.shares(loops, cpu, LLVM_MCA, inner_loops.ARM).items():
            if share < BOUND_ELSEWHERE.get(loop.function, LEAST_SHARE):
                found.add(("slow", loop.function, cpu, round(share, 3)))
    return found


@pytest.mark.parametrize("path", EXPECTED)
def test_each_product_keeps_the_multiply_adds_busy(path, tmp_path):
    assert sorted(faults(path, tmp_path)) == []


def test_planted_faults_fail(tmp_path):
    def plant(assembly):
        assembly = re.sub(r"bfmmla v\d+", "bfmmla v15", assembly)  # each then waits for the last
        assembly = re.sub(r"(bfdot .*\[3\])", r"\1; str q0, [sp]", assembly)
        return re.sub(r"sdot .*", "nop", assembly)

    found = {fault[:2] for fault in faults("neon_bf16", tmp_path, plant)}
    assert {name for kind, name in found if kind == "missing"} == INTEGERS
    assert {name for kind, name in found if kind == "spills"} == {"multiply_queries<BfdotMath, 8>"}
    assert {("slow", name) for name in BF16 if "Bfmmla" in name} <= found
