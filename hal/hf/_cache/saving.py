"""A `PagedCache` as pickle keeps it: plain data and snapshot files, which every later release must read."""

import dataclasses
import hashlib
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from hal._backend.registry import backend_for
from hal._cache.eviction import Eviction
from hal._cache.groups import planned
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field
from hal._core.meta import Capacity
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._cache.batch import PagedBatch, SharedPool
from hal.hf._inspect.identity import Identity
from hal.hf._inspect.runner import ModelRunner
from hal.transfer._snapshot.snapshot import Snapshot

_VERSION = 1
# It stands for kv-hal among the software, and changes only if a model's identity does. The release's own number would
# make every upgrade fall back to comparing weights, and so accept a model with other hooks, config or adapters.
_NAMING = "0.1.0"
_PLAIN = "length", "stored", "drafts", "unevicted"


def state_of(batch: PagedBatch) -> dict[str, Any]:
    batch.abandon()
    arguments, files = batch.shared.arguments, list[torch.Tensor | None]()
    fields = arguments["token_fields"] or {}
    with tempfile.TemporaryDirectory() as folder:
        for snapshot in batch.snapshots():
            if snapshot is not None:
                snapshot.save(path := Path(folder, "snapshot"))
            files.append(None if snapshot is None else torch.from_numpy(np.fromfile(path, np.uint8)))
    return {name: getattr(batch, name) for name in _PLAIN} | {
        "version": _VERSION,
        "snapshots": files,
        "pool": {name: arguments.get(name) for name in ("memory", "max_truncate", "k_scales", "v_scales")},
        "layers": [(cache.to_json(), attention.to_json()) for cache, attention in arguments["layers"]],
        "index_keys": {at: [(x.name, x.dtype, x.shape) for x in own] for at, own in fields.items()},
        "capacity": arguments["capacity"] and dataclasses.asdict(arguments["capacity"]),
        "eviction": batch.eviction and dict(vars(batch.eviction)),
        "context": batch.shared.context,
        "device": torch.empty(0, device=arguments["backend"].device),  # a tensor follows torch.load's map_location
    }


def batch_from(state: dict[str, Any]) -> PagedBatch:
    if state["version"] > _VERSION:
        raise UnsupportedError("A later release of kv-hal saved this PagedCache. Upgrade kv-hal to load it.")
    layers = [(CacheSpec.from_json(cache), AttentionSpec.from_json(attention)) for cache, attention in state["layers"]]
    arguments = state["pool"] | {
        "layers": layers,
        "backend": backend_for(planned(layers), state["backend"], state["device"].device),
        "capacity": state["capacity"] and Capacity(**state["capacity"]),
        "prefix_caching": False,
        "token_fields": {at: [Field(*x, per="token") for x in own] for at, own in state.get("index_keys", {}).items()},
    }
    batch = PagedBatch(SharedPool(arguments, state["context"]), state["eviction"] and Eviction(**state["eviction"]))
    vars(batch).update({name: state[name] for name in _PLAIN})
    snapshots: list[Snapshot | None] = []
    with tempfile.TemporaryDirectory() as folder:
        for file in state["snapshots"]:
            if file is not None:
                file.cpu().numpy().tofile(path := Path(folder, "snapshot"))
            snapshots.append(None if file is None else Snapshot.load(path))
    batch.take_in(snapshots, batch.shared, batch.drafts)
    return batch


def name_of(runner: ModelRunner) -> tuple[str, ...]:
    """A model's class, a hash of its weights and RoPE, the software, and its identity, which holds only under that."""
    digest = hashlib.sha256(repr(getattr(runner.config, "rope_parameters", None)).encode())
    for tensor in (each for each in runner.model.parameters() if not each.is_meta):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    software = repr((sys.version_info[:2], _NAMING, torch.__version__, transformers.__version__))
    return type(runner.model).__name__, digest.hexdigest(), software, Identity(runner).read()


def calling_model(name: tuple[str, ...]) -> ModelRunner:
    """transformers does not tell a cache which model calls it, so a loaded one finds that model on the stack."""
    for frame, _ in traceback.walk_stack(None):
        model = frame.f_locals.get("self")
        if isinstance(model, transformers.PreTrainedModel) and type(model).__name__ == name[0]:
            own = name_of(runner := ModelRunner(model))
            if own == name or (own[:2] == name[:2] and own[2:3] != name[2:3]):
                return runner
            break
    raise HalError(f"This PagedCache holds the keys of another model. Pass it to the {name[0]} that it was saved from.")
