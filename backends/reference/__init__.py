"""The contract in plain torch, on any torch device: slow, short, and a starting point for a new vendor."""

import hal
from hal_backends.reference._backend import FullReferenceBackend, ReferenceBackend

__all__ = ["ReferenceBackend"]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [FullReferenceBackend]
