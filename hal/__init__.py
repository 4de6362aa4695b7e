"""One contract for the paged KV cache and attention, on any device. Start at `get_backend`."""

from hal._compress.policy import Eviction
from hal._contract.backend import Backend
from hal._contract.capabilities import Capabilities
from hal._contract.errors import HalError, OutOfBlocksError, UnavailableError, UnsupportedError
from hal._contract.layer import LayerCache
from hal._contract.layout import get_kv_cache_layout, set_kv_cache_layout
from hal._contract.merge import merge_states
from hal._contract.meta import Capacity, ForwardMeta, ForwardMode
from hal._contract.plan import AttentionCall, BasePlan, Plan
from hal._contract.plugins import hookimpl
from hal._contract.registry import get_backend
from hal._contract.specs import AttentionSpec, CacheSpec
from hal._contract.step import Step
from hal._pool.cache import KVCache
from hal._pool.step import CacheStep

__version__ = "0.1.0"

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
    "ForwardMeta",
    "ForwardMode",
    "HalError",
    "KVCache",
    "LayerCache",
    "OutOfBlocksError",
    "Plan",
    "Step",
    "UnavailableError",
    "UnsupportedError",
    "get_backend",
    "get_kv_cache_layout",
    "hookimpl",
    "merge_states",
    "set_kv_cache_layout",
]
