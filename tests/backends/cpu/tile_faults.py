"""Faults to plant in the AMX kernel. They are compiled in together, and the variable HAL_FAULT switches one on.

As a program, it runs each fault's test in a process of its own, and prints how they ended as JSON.
"""

import json
import multiprocessing
import os
import tempfile
from typing import NamedTuple


class Fault(NamedTuple):
    right: str  # its first place in the kernel is replaced
    wrong: str
    test: str
    symptom: str


UNFILLED, STALE = "test_tiles_that_queries_and_keys_do_not_fill", "test_nans_of_an_earlier_call_change_no_bit"
WRONG_NUMBERS = "Tensor-likes are not close"
SHORT_TILE = "[] { TileConfig config; config.rows[6] = 8; return config; }()"
FAULTS = {
    "stride": Fault("4 * row) : tiles::", "(ON ? 2 : 4) * row) : tiles::", UNFILLED, WRONG_NUMBERS),
    "shape": Fault("ldtilecfg(kTileConfig)", f"ldtilecfg(ON ? {SHORT_TILE} : kTileConfig)", UNFILLED, "do not match"),
    "no configuration": Fault("tiles::ldtilecfg(", "if (!ON) tiles::ldtilecfg(", UNFILLED, "not configured"),
    "no release": Fault("tiles::tilerelease()", "if (!ON) tiles::tilerelease()", UNFILLED, "left configured"),
    "stale sums": Fault("Sums::clear()", "if (!ON) Sums::clear()", UNFILLED, WRONG_NUMBERS),
    "stale values": Fault("if (Values) clear", "if (Values && !ON) clear", STALE, "AssertionError"),
    "stale weights": Fault("pair < pairs ?", "pair < pairs || ON ?", UNFILLED, WRONG_NUMBERS),
    "no rescaling": Fault("keep[query] != 1", "keep[query] != 1 && !ON", UNFILLED, WRONG_NUMBERS),
    "half a query": Fault(
        "term < query_terms(key)",
        "term < (ON ? 1 : query_terms(key))",
        "test_a_rotated_query_keeps_its_sixteen_bits",
        WRONG_NUMBERS,
    ),
    "overrun": Fault(
        "Indexer<AmxMath>::floats(cache, ",
        "Indexer<AmxMath>::floats(cache, ON ? queries : ",
        "test_select_with_one_query_stays_within_its_memory",
        "heap-buffer-overflow",
    ),
}


def plant(csrc):
    sources = {path: path.read_text() for path in (csrc / "kernels/tile_products.h", csrc / "isa_amx.cpp")}
    for name, fault in FAULTS.items():
        (path,) = (path for path, text in sources.items() if fault.right in text)
        switch = f'(!std::strcmp(std::getenv("HAL_FAULT"), "{name}"))'
        sources[path] = sources[path].replace(fault.right, fault.wrong.replace("ON", switch), 1)
    for path, text in sources.items():
        path.write_text(text)


def main():
    os.environ |= {"HAL_CPU_ISA": "amx", "HAL_FAULT": ""}
    import torch

    import hal
    from tests.backends.cpu import test_amx

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    amx = hal.get_backend("cpu")
    amx.proves_kernels = False

    def run(test):
        function = getattr(test_amx, test)
        function(amx, *["int8"] * (function.__code__.co_argcount - 1))

    def run_with(name, errors):
        os.dup2(errors.fileno(), 2)
        os.environ["HAL_FAULT"] = name
        run(FAULTS[name].test)

    for test in {fault.test for fault in FAULTS.values()}:  # each passes without its fault
        run(test)
    endings = {}
    for name in FAULTS:
        with tempfile.TemporaryFile("w+") as errors:
            child = multiprocessing.get_context("fork").Process(target=run_with, args=(name, errors))
            child.start()
            child.join()
            errors.seek(0)
            endings[name] = child.exitcode, errors.read()
    print(json.dumps(endings))


if __name__ == "__main__":
    main()
