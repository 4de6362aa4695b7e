"""Lets another process on the host use a cache's tensors, through torch's shared-memory handles."""

import json
from typing import Any

import torch

from hal._backend.backend import Backend
from hal._core import values
from hal._core.dlpack import is_foreign
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.formats import dtype_name, storage_dtype
from hal._core.layer import LayerCache
from hal._core.specs import CacheSpec
from hal.transfer._rows.convert import layer_scales
from hal.transfer._rows.side import Layers, layer_list

_FORMAT = "kv-hal-shared-1"
# By device type: the storage methods behind torch.multiprocessing, which itself would need pickle.
_METHODS = {"cpu": ("_share_filename_cpu_", "_new_shared_filename_cpu"), "cuda": ("_share_cuda_", "_new_shared_cuda")}


def share(layers: Layers) -> str:
    """Lets another process on this host use the layers' memory, for as long as they live in this process.

    On a CPU the first call moves the layers into shared memory, so make it while nothing else uses them.

    Args:
        layers: One layer or a list of them, all in CPU memory or all in CUDA memory.

    Returns:
        JSON text to pass to `attach`.

    Raises:
        UnsupportedError: If the layers are on another kind of device, on two kinds, or in another framework's memory.
        HalError: If the system cannot share so much memory.
    """
    listed = layer_list(layers)
    for layer in listed:
        layer.spans()  # which refuses a tensor that was freed or reshaped
        if any(map(is_foreign, layer.block_tensors().values())):  # torch would move them, and leave their owner behind
            raise UnsupportedError(
                "The layers lie in another framework's memory, which torch cannot share. "
                "Allocate them with the backend, or use a Channel."
            )
    kinds = {layer.device.type for layer in listed}
    if len(kinds) > 1 or not kinds <= _METHODS.keys():
        raise UnsupportedError(
            f"The layers are on {' and '.join(sorted(kinds))}, but torch shares only cpu or cuda memory, "
            "and a backend has one device. Use a Channel or a snapshot."
        )
    kind, handles, places = kinds.pop(), list[list[object]](), dict[torch.UntypedStorage, int]()

    def describe(tensor: torch.Tensor) -> dict[str, Any]:
        storage = tensor.untyped_storage()
        if storage not in places:  # a pool's layers may be views of one buffer
            places[storage] = len(handles)
            try:
                handle = getattr(storage, _METHODS[kind][0])()
            except RuntimeError as error:
                raise HalError(
                    f"Cannot share {storage.nbytes():,} bytes ({summarise(error)}). On a CPU, check /dev/shm's size."
                ) from None
            handles.append([{"hex": part.hex()} if isinstance(part, bytes) else part for part in handle])
        view = {"offset": tensor.storage_offset(), "shape": tensor.shape, "strides": tensor.stride()}
        return {"storage": places[storage], "dtype": dtype_name(tensor.dtype), **view}

    described = [
        {
            "spec": json.loads(layer.spec.to_json()),
            "tensors": {name: describe(tensor) for name, tensor in layer.block_tensors().items()},
            "scales": {name: scale for name, scale in layer_scales(layer).items() if scale is not None},
            "own_layout": layer.own_layout,
        }
        for layer in listed
    ]
    gpus = sorted({_gpu(layer.device) for layer in listed}) if kind == "cuda" else []
    return json.dumps({"format": _FORMAT, "device": kind, "gpus": gpus, "storages": handles, "layers": described})


def attach(backend: Backend, shared: str | bytes) -> list[LayerCache]:
    """Opens the layers that another process gave to `share`. Nothing orders the two processes' accesses.

    Args:
        backend: A backend on the layers' device. Layers in a backend's own layout need that backend.
        shared: The text that `share` returned.

    Returns:
        Layers over the same memory.

    Raises:
        HalError: If the text is malformed, the owner no longer holds the layers, or they are on another device.
        UnsupportedError: If the backend cannot read the layers' layout.
    """
    values.instance("backend", backend, Backend)
    try:
        data = json.loads(shared)
        if data["format"] != _FORMAT:
            raise ValueError(f"its format is {values.show(data['format'])}, not {_FORMAT!r}")
        if data["device"] != backend.device.type:
            raise HalError(f"The layers are in {data['device']} memory, but the backend is on {backend.device}.")
        if data.get("gpus"):
            _renumber(data["storages"], data["gpus"], backend.device)
        storages = [_open(data["device"], handle) for handle in data["storages"]]
        layers = []
        for layer in data["layers"]:
            tensors = {name: _view(storages[view.pop("storage")], **view) for name, view in layer["tensors"].items()}
            for name, scale in layer["scales"].items():
                tensors[name] = torch.tensor(scale, dtype=torch.float32, device=backend.device)
            _require_layout(backend, layer.get("own_layout"))
            layers.append(backend.wrap(CacheSpec(**layer["spec"]), **tensors))
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        raise HalError(f"This is not what share() returns ({summarise(error)}). Pass its text unchanged.") from None
    return layers


def _gpu(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _renumber(handles: list[list[Any]], gpus: list[str], device: torch.device) -> None:
    """A handle begins with the owner's number for its GPU, which CUDA_VISIBLE_DEVICES may make another here."""
    if gpus != [_gpu(device)]:
        raise HalError(
            f"The layers are on GPU {values.show(gpus)}, but {device} is {_gpu(device)}. Use a backend on their GPU."
        )
    for handle in handles:
        handle[0] = device.index


def _require_layout(backend: Backend, own_layout: str | None) -> None:
    """Equal shapes do not show that the bytes are in the same order."""
    if own_layout != (backend.name if backend.capabilities.own_layout else None):
        layout = "a standard layout" if own_layout is None else f"the own layout of {values.show(own_layout)}"
        raise UnsupportedError(
            f"The layers are in {layout}, which {backend.name} cannot read. Use the owner's backend, or a Channel."
        )


def _open(kind: str, handle: list[Any]) -> torch.UntypedStorage:
    parts = [bytes.fromhex(part["hex"]) if isinstance(part, dict) else part for part in handle]
    try:
        if kind == "cuda":
            torch.cuda.init()
        storage: torch.UntypedStorage = getattr(torch.UntypedStorage, _METHODS[kind][1])(*parts)
    except RuntimeError as error:
        raise HalError(
            f"Cannot open the shared memory ({summarise(error)}). "
            "Its owner must be another process on this host, and still hold the layers."
        ) from None
    return storage


def _view(storage: torch.UntypedStorage, dtype: str, offset: int, shape: list[int], strides: list[int]) -> torch.Tensor:
    with torch.inference_mode(False):
        whole = torch.empty(0, dtype=storage_dtype(dtype_name(dtype)), device=storage.device).set_(storage)
        return whole.as_strided(shape, strides, offset)  # which refuses a view that leaves the storage
