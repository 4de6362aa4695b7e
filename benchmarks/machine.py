"""Describes the machine and the software that the other benchmarks run on."""

import re
from importlib.metadata import version
from pathlib import Path

import hal
from benchmarks.timing import row

if __name__ == "__main__":
    family = re.findall(r"cpu family\s*: (\d+)", Path("/proc/cpuinfo").read_text())[0]
    cpu = hal.get_backend("cpu").describe()
    row("Processor", "Threads", "Kernels", "torch", "transformers")
    row(f"{cpu['device']}, family {family}", cpu["threads"], cpu["kernels"], cpu["torch"], version("transformers"))
