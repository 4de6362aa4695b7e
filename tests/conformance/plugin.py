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


@hal.hookimpl
def hal_backends():
    return [Unruly, Stillborn, Absent, FAULTS["window_off_by_one"][0]]
