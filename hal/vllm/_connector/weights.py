"""Names a model's weights as vLLM loads them, and notices when they change."""

import json
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from blake3 import blake3
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

if TYPE_CHECKING:  # models have no base class, so this one stands for all
    from vllm.model_executor.models.transformers.base import Base as Model

_Weights = Iterable[tuple[str, torch.Tensor]]
_COLUMNS = 1021  # a prime, so that rows or heads which change places also change columns
# By the model's id. Its `load_weights` would not tell, because vLLM may wrap that again.
_WATCHED: "weakref.WeakValueDictionary[int, Checkpoint]" = weakref.WeakValueDictionary()


class Checkpoint:
    """Stands in for a model's `load_weights`, and hashes what passes through it.

    A checkpoint's tensors pass whole, before they are sharded or packed, so they are the same at any TP degree. Its
    files would not do, since they can be overwritten, and vLLM need not read all of them or any.
    """

    def __init__(self, model: "Model") -> None:
        self.digests: dict[str, list[str]] = {}
        self.sealed = self.differs = False
        self._load, model.load_weights = model.load_weights, self
        _WATCHED[id(model)] = self

    def __call__(self, weights: _Weights, *args: Any, **kwargs: Any) -> Any:
        return self._load(self._hashed(weights), *args, **kwargs)

    def _hashed(self, weights: _Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if not self.sealed:
                self.digests.setdefault(name, []).append(tensor_digest(tensor))
            elif not self.differs:  # the same weights come again after a deep sleep
                self.differs = self.digests.get(name) != [tensor_digest(tensor)]
            yield name, tensor


class Weights:
    """One rank's weights, as they are when vLLM has started."""

    def __init__(self, model: "Model", rank: int) -> None:
        self._model = model
        self._checkpoint = _WATCHED.get(id(model)) or Checkpoint(model)
        self._checkpoint.sealed = True
        self._checksums, self._code = _checksums(model), _code(model)

        self.from_checkpoint = bool(self._checkpoint.digests)
        self.name: str | None = None
        """None if the weights cannot be read."""
        if self.from_checkpoint:
            self.name = digest(self._checkpoint.digests)
        elif all(each.numel() and not each.is_meta for each in model.parameters()):  # a kernel may have taken them
            self.name = digest([rank, {name: tensor_digest(each) for name, each in _state(model).items()}])

    def changed(self) -> bool:
        """Reads every weight, because a write through `.data`, as vLLM makes them, leaves no other trace."""
        # A reload also covers weights that only a kernel can read.
        if self._checkpoint.differs or self._code != _code(self._model):
            return True
        then, now = self._checksums, _checksums(self._model)
        return now.keys() != then.keys() or not all(torch.equal(now[device], then[device]) for device in now)


def digest(value: object) -> str:
    """Of anything that JSON can hold."""
    return str(blake3(json.dumps(value, sort_keys=True).encode()).hexdigest())


def tensor_digest(tensor: torch.Tensor) -> str:
    parts = [blake3(part.cpu().numpy(), max_threads=blake3.AUTO).hexdigest() for part in _bytes(tensor, False)]
    return digest([str(tensor.dtype), tensor.shape, parts])


def _state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the buffers that a checkpoint can hold. A tied weight comes once."""
    names = {id(each): (name, each) for name, each in model.state_dict(keep_vars=True).items()}
    return dict(names.values())


def _code(model: torch.nn.Module) -> list[object]:
    """What runs, as `LLM.apply_model` can change it: each module's `forward` and hooks."""
    return [(x.forward, *x._forward_pre_hooks.values(), *x._forward_hooks.values()) for x in model.modules()]  # noqa: SLF001


def _checksums(model: torch.nn.Module) -> dict[torch.device, torch.Tensor]:
    """For each device, the sums of each tensor's 64-bit words in columns, and the bytes that fill no row."""
    pieces: dict[torch.device, list[torch.Tensor]] = {}
    for part in (part for tensor in _state(model).values() for part in _bytes(tensor, True)):
        own = pieces.setdefault(part.device, [])
        if whole := len(part) - len(part) % (8 * _COLUMNS):
            aligned = part[:whole].clone() if part.storage_offset() % 8 else part[:whole]
            own.append(aligned.view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8))
        own.append(part[whole:])
    return {device: torch.cat(own) for device, own in pieces.items()}


def _bytes(tensor: torch.Tensor, in_memory_order: bool) -> Iterator[torch.Tensor]:
    """Flat uint8 tensors. There are several if `tensor` wraps others, as TorchAO's do."""
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _bytes(getattr(tensor, name), in_memory_order)
    elif tensor.numel() and not tensor.is_meta:
        data = tensor.data
        if in_memory_order and not data.is_contiguous():  # which spares a transposed weight a copy
            data = data.permute(data.dim_order())
        yield data.contiguous().view(-1).view(torch.uint8)
