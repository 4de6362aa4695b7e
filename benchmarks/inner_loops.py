"""Models the cpu kernels' inner loops with llvm-mca, so that a gain does not depend on one noisy machine.

python -m benchmarks.inner_loops [--binary FILE] [--only REGEX] [--cpus NAME ...] [--llvm-mca PATH] [--show]

Each cell is a loop's share of the rate at which that core runs the loop's multiply-adds alone.
The binary may be for x86-64 or for aarch64, and may be one object file.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hal_backends.cpu import _native

WITHOUT = {"zmm": ("znver2", "znver3"), "dpbf16|dpwssd": ("skylake-avx512",)}
MULTIPLY_ADD = re.compile(r"vfmadd|vdpbf16ps|vpdpwssd|vpmaddwd|fmla|bfdot|bfmmla|sdot")
# llvm-mca takes these for microcode on Zen 2, and gives them a hundred cycles.
UNMODELLED = {"vcvtph2ps|vpmaskmovd": ("znver2",)}
SPILL = re.compile(r"mm\d+,-?\w*\(%r[sb]p\)|^st[rpu1]|\bsp\b|\[x29")
INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(.*?)(?:# .*|//.*)?$", re.MULTILINE)
JUMP = re.compile(r"(?:j\w+|b\.\w+|b|[ct]bn?z)\s.*?([0-9a-f]+) <")


@dataclass(frozen=True)
class Architecture:
    triple: str
    objdump: str
    cpus: tuple[str, ...]
    products: str  # matches the functions of the loops that matter most
    jump: tuple[str, ...] = ()  # what closes a loop, unless it fuses with the comparison


X86 = Architecture(
    "x86_64",
    "objdump",
    ("znver2", "znver3", "znver4", "skylake-avx512", "sapphirerapids"),
    r"(bfloat16|e4m3fn|int8|int4)\b.* 4>$|multiply_keys|sum_values.* [68]>",
)
ARM = Architecture(
    "aarch64",
    "aarch64-linux-gnu-objdump",
    ("neoverse-v1", "neoverse-v2", "neoverse-n2"),
    r"dot_rows|add_rows|multiply_keys|multiply_queries|sum_values|::dot_keys|sum_blocks",
    ("b.ne #0",),
)


def architecture_of(binary: Path) -> Architecture:
    with binary.open("rb") as file:
        return ARM if file.read(19)[18:] == b"\xb7" else X86  # ELF's e_machine


@dataclass(frozen=True)
class Loop:
    function: str
    body: tuple[str, ...]  # without its closing jump

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [line for line in self.body if pattern.search(line)]


def innermost_loops(binary: Path) -> Iterator[Loop]:
    """Those that have no branch inside."""
    listing = subprocess.check_output([architecture_of(binary).objdump, "-dC", "--no-show-raw-insn", binary], text=True)
    for name, code in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        function = re.sub(r"void |hal::|\(anonymous namespace\)::", "", name)
        function = re.sub(r"\(Format\)(\d+)", lambda number: list(_native.Format)[int(number[1])].name, function)
        function = function.partition("(")[0]
        run: dict[int, str] = {}
        for address, line in INSTRUCTION.findall(code):
            if jump := JUMP.match(line):
                if (target := int(jump[1], 16)) in run:
                    yield Loop(function, tuple(text for at, text in run.items() if at >= target))
                run = {}
            elif line.startswith("ret"):
                run = {}
            else:
                run[int(address, 16)] = " ".join(line.split())


def cycles(bodies: Sequence[Sequence[str]], cpu: str, llvm_mca: str, triple: str) -> list[float]:
    """What one turn of each loop takes."""
    turns = 100
    regions = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(body) + "\n# LLVM-MCA-END\n" for body in bodies)
    command = [llvm_mca, f"-mtriple={triple}", f"-mcpu={cpu}", f"-iterations={turns}", "-all-views=0", "-summary-view"]
    report = subprocess.check_output(command, input=regions, text=True)
    return [int(total) / turns for total in re.findall(r"Total Cycles: +(\d+)", report)]


def product_loops(binary: Path, only: str | None = None) -> list[Loop]:
    only = only or architecture_of(binary).products
    loops = dict.fromkeys(innermost_loops(binary))
    return [loop for loop in loops if re.search(only, loop.function) and len(loop.matching(MULTIPLY_ADD)) >= 4]


def independent(multiply_add: str) -> list[str]:
    """The instruction, on so many sums that none waits for another."""
    mnemonic, operands = multiply_add.split(" ", 1)
    if "%" not in operands:
        return [f"{mnemonic} v{sum_}.4s," + re.sub(r"v\d+", "v31", operands.split(",", 1)[1]) for sum_ in range(28)]
    kind = operands.rpartition("%")[2][:3]
    return [f"{mnemonic} %{kind}14,%{kind}15,%{kind}{sum_}" for sum_ in range(14)]


def shares(loops: Sequence[Loop], cpu: str, llvm_mca: str, architecture: Architecture) -> dict[Loop, float]:
    """Of the loops that the core can run, and llvm-mca can model."""
    lacks = [re.compile(pattern) for pattern, cpus in (WITHOUT | UNMODELLED).items() if cpu in cpus]
    loops = [loop for loop in loops if not any(map(loop.matching, lacks))]
    if not loops:
        return {}
    ideals = [independent(loop.matching(MULTIPLY_ADD)[0]) for loop in loops]
    times = cycles([*(loop.body + architecture.jump for loop in loops), *ideals], cpu, llvm_mca, architecture.triple)
    return {
        loop: len(loop.matching(MULTIPLY_ADD)) * times[len(loops) + index] / len(ideals[index]) / times[index]
        for index, loop in enumerate(loops)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=_native.__file__)
    parser.add_argument("--only")
    parser.add_argument("--cpus", nargs="+")
    parser.add_argument("--llvm-mca", default="llvm-mca", help="of LLVM 19 or later")
    parser.add_argument("--show", action="store_true", help="print each loop's instructions")
    args = parser.parse_args()
    architecture, loops = architecture_of(args.binary), product_loops(args.binary, args.only)
    cpus = args.cpus or architecture.cpus
    columns = [shares(loops, cpu, args.llvm_mca, architecture) for cpu in cpus]
    print("| Loop | Vectors | Multiply-adds | Instructions | Spills |", " | ".join(cpus), "|")
    print("|---" * (5 + len(cpus)) + "|")
    for loop in loops:
        products = loop.matching(MULTIPLY_ADD)
        counts = len(products), len(loop.body) + 1, len(loop.matching(SPILL))
        cells = [f"{column[loop]:.2f}" if loop in column else "" for column in columns]
        vectors = products[0].rpartition("%")[2][:3] if architecture is X86 else "neon"
        print("", loop.function, vectors, *counts, *cells, "", sep=" | ")
        if args.show:
            print(*loop.body, sep="\n")


if __name__ == "__main__":
    main()
