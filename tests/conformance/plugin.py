"""Backends that misbehave as a process, offered by entry point in test_command.py."""

import os
import signal
import time

import hal
from hal_backends.reference import ReferenceBackend
from tests.conformance.broken import FAULTS


class Unruly(ReferenceBackend):
    name = "unruly"

    def store(self, layer, *args):
        print("{}\n\x07noise", flush=True)
        if layer.spec.dtype == "float32":
            os.kill(os.getpid(), signal.SIGSEGV)
        if layer.spec.dtype == "float16":
            time.sleep(600)
        if layer.spec.dtype == "int8":
            os._exit(0)
        super().store(layer, *args)


class Stillborn(ReferenceBackend):
    name = "stillborn"

    def __init__(self):
        os._exit(0)


class Absent(ReferenceBackend):
    name = "absent"

    def unavailable(self):
        return "Plug the card in."


class Sticky(ReferenceBackend):
    """After one bad kernel, every later launch in the process fails, as CUDA's do."""

    name = "sticky"
    broken = False

    def store(self, layer, *args):
        self.broken |= layer.spec.dtype == "float16"
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered \x1b[2J\x9b\r \u00e9")
        super().store(layer, *args)


@hal.hookimpl
def hal_backends():
    return [Unruly, Sticky, Stillborn, Absent, FAULTS["window_off_by_one"][0]]
