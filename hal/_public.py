"""The names that `hal` exports."""

from hal._backend.backend import Backend
from hal._backend.call import AttentionCall, SelectCall
from hal._backend.capabilities import Capabilities
from hal._backend.kernel import Kernel, Shortcut
from hal._backend.plan import BasePlan, Plan
from hal._backend.registry import get_backend, hookimpl
from hal._cache.cache import KVCache
from hal._cache.eviction import Eviction
from hal._cache.step import CacheStep
from hal._core.errors import HalError, OutOfBlocksError, UnavailableError, UnsupportedError
from hal._core.fields import Field
from hal._core.formats import Format
from hal._core.layer import LayerCache, LayerForm
from hal._core.merge import merge_states
from hal._core.meta import Capacity, ForwardMeta, ForwardMode
from hal._core.specs import AttentionSpec, CacheSpec, get_kv_cache_layout, set_kv_cache_layout
from hal._core.step import Step
from hal._core.tensors import as_tensor
from hal._store.stats import StoreStats
from hal._store.store import PrefixStore

__all__ = [
    "AttentionCall",
    "AttentionSpec",
    "Backend",
    "BasePlan",
    "CacheSpec",
    "CacheStep",
    "Capabilities",
    "Capacity",
    "Eviction",
    "Field",
    "Format",
    "ForwardMeta",
    "ForwardMode",
    "HalError",
    "KVCache",
    "Kernel",
    "LayerCache",
    "LayerForm",
    "OutOfBlocksError",
    "Plan",
    "PrefixStore",
    "SelectCall",
    "Shortcut",
    "Step",
    "StoreStats",
    "UnavailableError",
    "UnsupportedError",
    "as_tensor",
    "get_backend",
    "get_kv_cache_layout",
    "hookimpl",
    "merge_states",
    "set_kv_cache_layout",
]
