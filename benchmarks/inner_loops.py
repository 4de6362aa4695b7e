"""Models the cpu kernels' inner loops with llvm-mca, so that a gain does not depend on one noisy machine.

python -m benchmarks.inner_loops [--binary FILE] [--only REGEX] [--cpus NAME ...] [--llvm-mca PATH] [--show]

Each cell is a loop's share of the rate at which that core runs the loop's multiply-adds alone.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hal_backends.cpu import _native

CPUS = ("znver2", "znver3", "znver4", "skylake-avx512", "sapphirerapids")
WITHOUT = {"zmm": ("znver2", "znver3"), "dpbf16|dpwssd": ("skylake-avx512",)}
MULTIPLY_ADD = re.compile(r"vfmadd|vdpbf16ps|vpdpwssd|vpmaddwd")
# llvm-mca takes these for microcode on Zen 2, and gives them a hundred cycles.
UNMODELLED = {"vcvtph2ps|vpmaskmovd": ("znver2",)}
SPILL = re.compile(r"mm\d+,-?\w*\(%r[sb]p\)")
INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t([^#\n]*)", re.MULTILINE)
JUMP = re.compile(r"(?:j\w+|b\.\w+|b|[ct]bn?z)\s.*?([0-9a-f]+) <")


@dataclass(frozen=True)
class Loop:
    function: str
    body: tuple[str, ...]  # without its closing jump

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [line for line in self.body if pattern.search(line)]


def innermost_loops(binary: Path, objdump: str = "objdump") -> Iterator[Loop]:
    """Those that have no branch inside."""
    listing = subprocess.check_output([objdump, "-dC", "--no-show-raw-insn", binary], text=True)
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
            else:
                run[int(address, 16)] = " ".join(line.split())


def cycles(bodies: Sequence[Sequence[str]], cpu: str, llvm_mca: str, triple: str = "x86_64") -> list[float]:
    """What one turn of each loop takes."""
    turns = 100
    regions = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(body) + "\n# LLVM-MCA-END\n" for body in bodies)
    command = [llvm_mca, f"-mtriple={triple}", f"-mcpu={cpu}", f"-iterations={turns}", "-all-views=0", "-summary-view"]
    report = subprocess.check_output(command, input=regions, text=True)
    return [int(total) / turns for total in re.findall(r"Total Cycles: +(\d+)", report)]


def shares(loops: Sequence[Loop], cpu: str, llvm_mca: str) -> dict[Loop, float]:
    """Of the loops that the core can run, and llvm-mca can model."""
    lacks = [re.compile(pattern) for pattern, cpus in (WITHOUT | UNMODELLED).items() if cpu in cpus]
    loops = [loop for loop in loops if not any(map(loop.matching, lacks))]
    if not loops:
        return {}
    ideals = []
    for loop in loops:
        mnemonic, operands = loop.matching(MULTIPLY_ADD)[0].split(" ", 1)
        kind = operands.rpartition("%")[2][:3]
        ideals.append([f"{mnemonic} %{kind}14,%{kind}15,%{kind}{sum_}" for sum_ in range(14)])
    times = zip(cycles([loop.body for loop in loops], cpu, llvm_mca), cycles(ideals, cpu, llvm_mca), strict=True)
    return {
        loop: len(loop.matching(MULTIPLY_ADD)) * ideal / 14 / time
        for loop, (time, ideal) in zip(loops, times, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=_native.__file__)
    parser.add_argument("--only", default=r"(bfloat16|e4m3fn|int8|int4)\b.* 4>$|multiply_keys|sum_values.* [68]>")
    parser.add_argument("--cpus", nargs="+", default=CPUS)
    parser.add_argument("--llvm-mca", default="llvm-mca", help="of LLVM 19 or later")
    parser.add_argument("--show", action="store_true", help="print each loop's instructions")
    args = parser.parse_args()
    loops = [
        loop
        for loop in dict.fromkeys(innermost_loops(args.binary))
        if re.search(args.only, loop.function) and len(loop.matching(MULTIPLY_ADD)) >= 4
    ]
    columns = [shares(loops, cpu, args.llvm_mca) for cpu in args.cpus]
    print("| Loop | Vectors | Multiply-adds | Instructions | Spills |", " | ".join(args.cpus), "|")
    print("|---" * (5 + len(args.cpus)) + "|")
    for loop in loops:
        products = loop.matching(MULTIPLY_ADD)
        counts = len(products), len(loop.body) + 1, len(loop.matching(SPILL))
        cells = [f"{column[loop]:.2f}" if loop in column else "" for column in columns]
        print("", loop.function, products[0].rpartition("%")[2][:3], *counts, *cells, "", sep=" | ")
        if args.show:
            print(*loop.body, sep="\n")


if __name__ == "__main__":
    main()
