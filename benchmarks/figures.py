"""Measures the manual's figures, and writes each table between its markers. `make figures` runs this.

python -m benchmarks.figures [TABLE ...]

Each command has a process of its own, so that none is timed in what another left behind.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import multiple, note

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
Row = list[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    """Empty if the commands print their own."""
    commands: Sequence[str]
    variant: str | None = None
    """A command's pattern. Each command runs once more in this form, and that run's last cells make one more column."""

    def measure(self) -> list[Row]:
        rows = [list(self.header)] if self.header else []
        for command in self.commands:
            found = run(command)
            if self.variant:
                again = run(self.variant.format(command))
                found = [[*first, second[-1]] for first, second in zip(found, again, strict=True)]
            rows += found
        return rows


def measures(module: str, names: str = "", argument: str = "") -> list[str]:
    return [f"{shlex.quote(sys.executable)} -m benchmarks.{module} {name} {argument}" for name in names.split() or [""]]


def make(target: str, flags: str) -> list[str]:
    return [f"make --silent {target} FLAGS={shlex.quote(flags)}"]


RATIOS = "What", "Against", "Result"
BY_INSTRUCTIONS = "With bf16 instructions", "With only AVX2"
ON_AVX2 = "HAL_CPU_ISA=avx2 {}"
TABLES = {
    "machine": Table((), measures("machine")),
    # The quantised workloads are left to "formats", so that their speed stands once.
    "peers": Table((), make("peer-speed", "--skip fp8 int8 int4 --chart docs/performance.svg")),
    "peers_avx2": Table((), make("peer-speed-avx2", "--only 'Decode 16' MLA Prefill Groups queries")),
    "engines": Table(
        RATIOS,
        [*make("vllm-speed", "--eager"), *make("sglang-speed", "--turns 1"), *measures("engine", "long chat batch")],
    ),
    "formats": Table(("Format", *BY_INSTRUCTIONS), measures("cpu_costs", "formats mla_formats"), ON_AVX2),
    "prefixes": Table(RATIOS, [*measures("cpu_costs", "shared_prefix"), *measures("engine", "prefix hybrid")]),
    "masks": Table(RATIOS, [*measures("masks"), *measures("selection")]),
    "costs": Table(
        RATIOS,
        [
            *measures("cpu_costs", "small_call uncached large_write scaling planning scheduling"),
            *measures("flash_calls"),
            *measures("pool"),
            *measures("engine", "identity"),
        ],
    ),
    "store": Table(("What", "Against", "Folder", "Redis"), measures("store", "hit storing lookup info"), "{} redis"),
    "transfer": Table(RATIOS, measures("transfer")),
    "eviction": Table(RATIOS, [*measures("eviction"), *measures("engine", "eviction")]),
    "format_quality": Table((), measures("quality", "formats")),
    "eviction_quality": Table((), measures("quality", "eviction", "docs/eviction.svg")),
    "mla_capacity": Table((), measures("mla_capacity")),
}


def run(command: str) -> list[Row]:
    note(f"[{time.strftime('%X')}] {command}")
    done = subprocess.run(command, shell=True, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode or not (rows := rows_of(done.stdout)):
        sys.exit(f"{done.stdout}This gave no figures: {command}")
    return rows


def rows_of(text: str) -> list[Row]:
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def markdown(rows: list[Row]) -> str:
    """Columns of plain numbers are aligned to the right."""
    columns = zip(*rows[1:], strict=True)
    rule = "".join("--:|" if all(re.fullmatch(r"[\d.,%×]*", cell) for cell in each) else "---|" for each in columns)
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([header, f"|{rule}", *body])


def block(name: str) -> tuple[Path, re.Match[str]]:
    """The one page that has this table, and the table's text there."""
    pattern = re.compile(rf"(?<=<!-- figures: {name} -->\n\n).*?(?=\n\n<!-- end -->)", re.DOTALL)
    [found] = [(page, match) for page in PAGES for match in pattern.finditer(page.read_text("utf-8"))]
    return found


def write(name: str, rows: list[Row]) -> None:
    page, old = block(name)
    page.write_text(old.string[: old.start()] + markdown(rows) + old.string[old.end() :], "utf-8")


def headlines() -> list[Row]:
    """The README's table. It repeats figures from the manual's, and so cannot disagree with them."""
    peers, engines = (rows_of(block(name)[1][0]) for name in ("peers", "engines"))
    against = f"the fastest of {', '.join(peers[0][3:-1])} and {peers[0][-1]}"
    attention = {"Decode 16 × 2,048": "Decode of 16 × 2,048 tokens", "Prefill 2,048": "Prefill of 2,048 tokens"}
    least = {name: min(float(cell) for cell in cells[2:] if cell) for name, *cells in peers if name in attention}
    rows = [[attention[name], against, f"{multiple(value)} the speed"] for name, value in least.items()]
    wanted = re.compile(r"(vLLM|SGLang) in bfloat16$|transformers, .* tokens$|`hal.hf.generate`")
    return [list(RATIOS), *rows, *(each for each in engines if wanted.match(each[0]))]


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(TABLES):
        sys.exit(f"There is no table {unknown.pop()!r}. The tables are {', '.join(TABLES)}.")
    os.environ["PYTHONIOENCODING"] = "utf-8"
    for name in sys.argv[1:] or TABLES:
        write(name, TABLES[name].measure())
    write("headlines", headlines())


if __name__ == "__main__":
    main()
