"""One identity for everything that a model computes with, and its name in stores and snapshots."""

import hashlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator

import torch

from hal._core.errors import HalError
from hal._core.formats import dtype_name
from hal.hf._inspect.checksum import checksums
from hal.hf._inspect.description import Description
from hal.hf._inspect.runner import ModelRunner

_log = logging.getLogger(__name__)

_FAMILY = "hal.hf/2"  # a change to what the identity covers must also change `_NAMING` in _cache/saving.py
_NARROW = torch.bfloat16, torch.float16
_NAME = re.compile(
    rf"{re.escape(_FAMILY)}:(?P<dtype>\w+):\w+:(?P<frequencies>\w+):(?P<bfloat16>\w+)/(?P<bfloat16_reach>\d{{1,10}})"
    r"(:(?P<float16>\w+)/(?P<float16_reach>\d{1,10}))?"
)
_MOST_DRIFT = 0.1  # radians, between the angles by which two models rotate a key


class Identity:
    """Reads a model's description and the checksums of its tensors. `digest` is from the latest reading."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._places = runner, _places(runner)
        self._description: Description | None = None
        self._name: str | None = None
        self.digest = ""

    @property
    def description(self) -> Description:
        if self._description is None:
            self.read()
        assert self._description is not None
        return self._description

    def read(self) -> str:
        """Reads every byte, which costs about as much as a decode step."""
        description = self._current_description()
        tensors = [tensor for _, tensor in description.tensors]
        offloaded = (checksums([tensor])[0] for _, tensor in _offloaded(description))
        digest = _digest(description.digest, description.precisions, [*checksums(tensors), *offloaded])
        if digest != self.digest:
            self._name = None
        self.digest = digest
        return digest

    def name(self) -> str:
        """The digest, and what is needed to compare the model with itself in another dtype."""
        description, dtype = self.description, self._runner.model.dtype
        if self._name is None:
            frequencies = _digest(b"", [], checksums([each.float() for each in _frequencies(description)]))
            rounded = [_rounded(description, narrow) for narrow in _NARROW[: 1 if dtype == torch.bfloat16 else 2]]
            self._name = ":".join([_FAMILY, dtype_name(dtype), self.digest, frequencies, *rounded])
        return self._name

    def is_named_by(self, name: str | None) -> bool:
        parts = (name or "").split(":")
        return not self.description.unreadable and parts[:1] + parts[2:3] == [_FAMILY, self.digest]

    def is_rounding_of(self, name: str, tokens: int) -> bool:
        """Whether one of the two models is just the other in a narrower dtype, as far as `tokens` tokens go."""
        ours, theirs = _NAME.match(self.name()), _NAME.match(name)
        if self.description.unreadable or not ours or not theirs or ours["dtype"] == theirs["dtype"]:
            return False
        narrow = "bfloat16" if "bfloat16" in (ours["dtype"], theirs["dtype"]) else "float16"
        if not ours[narrow] or ours[narrow] != theirs[narrow]:
            return False
        reach = min(int(each[f"{narrow}_reach"]) for each in (ours, theirs))
        return ours["frequencies"] == theirs["frequencies"] or tokens <= reach

    def _current_description(self) -> Description:
        before = self._description
        if before is None or not (before.is_current() and before.observers_still_watch()):
            self._runner.find_parts()
            self._description = Description(self._runner.model)
            if (cause := self._description.unreadable) and not (before and before.unreadable):
                _log.warning("The model uses %s, so its keys are not reused between calls.", cause)
        if _places(self._runner) != self._places:
            raise HalError("The model's weights have changed in number, dtype or device. Make a new Engine for it.")
        return self.description


def _places(runner: ModelRunner) -> list[tuple[torch.dtype, torch.device]]:
    own = itertools.chain.from_iterable(vars(module)["_parameters"].values() for module in runner.modules)
    return [(each.dtype, each.device) for each in own if each is not None]


def _offloaded(description: Description) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, weights[name]) for weights in description.offloaded for name in sorted(weights))


def _frequencies(description: Description) -> list[torch.Tensor]:
    """RoPE's. `from_pretrained(dtype=)` keeps them in float32, but `.to(dtype)` rounds them."""
    return [each for name, each in description.tensors if "inv_freq" in name and each.numel()]


def _rounded(description: Description, dtype: torch.dtype) -> str:
    """The model's digest in a narrower dtype, and up to which position rounding its frequencies is harmless."""
    tensors = (each for _, each in itertools.chain(description.tensors, _offloaded(description)))
    sums = (checksums([x.detach().to(dtype) if x.is_floating_point() and x.itemsize > 1 else x])[0] for x in tensors)
    errors = [float((each.float() - each.to(dtype).float()).abs().max()) for each in _frequencies(description)]
    return f"{_digest(description.digest, [], sums)}/{int(_MOST_DRIFT / max([1e-10, *errors]))}"


def _digest(structure: bytes, precisions: list[str], tensors: Iterable[bytes]) -> str:
    return hashlib.sha256(structure + repr(precisions).encode() + b"".join(tensors)).hexdigest()[:32]
