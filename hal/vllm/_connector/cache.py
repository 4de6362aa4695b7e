"""vLLM's cache as the prefix store takes it: layers and their slots, and recurrent states."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention, PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.kv_cache_interface import KVCacheConfig

import hal
from hal.vllm._backends import HalBackend
from hal.vllm._batch import Impl
from hal.vllm._releases import CacheGroup, cache_groups, why_states_cannot_move
from hal.vllm._support import chosen_backend

Tables = tuple[list[int], ...]
"""For each cache group, a request's blocks."""
StateBlocks = dict[int, dict[int, int]]
"""By a number of tokens, and then by cache group, the block that holds the state after them."""

NOT_CAUSAL = "attention that is not causal", "A prefix's keys depend on what follows. Drop the connector."
_ROWS_A_READ = 4096
_RECORD_TOKENS = 16


def refusal(what: str, reason: str) -> hal.UnsupportedError:
    return hal.UnsupportedError(f"kv-hal's connector cannot serve {what}. {reason}")


def served_groups(config: VllmConfig, cache_config: KVCacheConfig) -> list[CacheGroup]:
    """vLLM's cache groups, unless one is refused."""
    if not (groups := cache_groups(cache_config)):
        raise refusal("a model without a KV cache", "Drop the connector.")
    for group in groups:
        blocks = f"blocks of {group.block_size} tokens"
        if not (group.attends or group.recurrent):
            raise refusal(
                f"layers whose cache is kept by a {group.kind}",
                "It takes full attention, windows, chunks and recurrent layers. Drop the connector.",
            )
        if group.recurrent and (reason := why_states_cannot_move(config)):
            raise refusal("recurrent layers", reason)
        if group.recurrent and group.block_size % _RECORD_TOKENS:
            raise refusal(f"recurrent layers with {blocks}", f"Set block_size to a multiple of {_RECORD_TOKENS}.")
        if group.chunk and group.chunk % group.block_size:
            raise refusal(f"chunks of {group.chunk} tokens in {blocks}", "Set block_size to a divisor of the chunk.")
    return groups


class Cache:
    """One rank's layers, in the model's order, less those that borrow their keys from another."""

    def __init__(self, config: VllmConfig, groups: list[CacheGroup], tensors: dict[str, torch.Tensor]) -> None:
        self._groups = groups
        self.layers: list[hal.LayerCache] = []
        self.states: list[dict[str, torch.Tensor]] = []
        self._layer_groups: list[int] = []
        self._state_groups: list[int] = []
        numbers = {name: number for number, group in enumerate(groups) for name in group.layers}
        for name, layer in config.compilation_config.static_forward_context.items():
            if name not in numbers:
                continue
            if groups[numbers[name]].recurrent:
                recurrent: MambaBase = layer
                self.states.append({str(index): state for index, state in enumerate(recurrent.kv_cache)})
                self._state_groups.append(numbers[name])
            elif (impl := _impl(name, layer)).kv_sharing_target_layer_name is None:
                self.layers.append(impl.cache.over(tensors[name]))
                self._layer_groups.append(numbers[name])
        self.windows = [_in_whole_blocks(groups[number]) for number in self._layer_groups]
        self.chunks = [groups[number].chunk for number in self._layer_groups]

    def slots(self, tables: Tables, start: int, stop: int) -> list[torch.Tensor]:
        """For each layer, the slots of those tokens, with -1 where vLLM has given up the block."""
        by_group = {}
        for number in set(self._layer_groups):
            size, blocks = self._groups[number].block_size, torch.tensor(tables[number], device="cpu")[:, None]
            slots = torch.where(blocks == NULL_BLOCK_ID, -1, blocks * size + torch.arange(size, device="cpu"))
            by_group[number] = slots.flatten()[start:stop]
        return [by_group[number] for number in self._layer_groups]

    def state_slots(self, blocks: StateBlocks) -> dict[int, list[int]]:
        """Each recurrent layer's slot, at the lengths for which all have one."""
        slots = {end: [own.get(x, NULL_BLOCK_ID) for x in self._state_groups] for end, own in blocks.items()}
        return {end: own for end, own in slots.items() if own and NULL_BLOCK_ID not in own}

    def finite(self, slots: list[torch.Tensor], start: int, state_slots: dict[int, list[int]]) -> bool:
        """It reads only the last layer's rows from `start` on, and the last state, which a NaN in any other reaches."""
        if not all([*self.states[-1].values()][-1][own[-1]].float().isfinite().all() for own in state_slots.values()):
            return False
        batches = (some[some >= 0] for own in slots[-1:] for some in own[start:].split(_ROWS_A_READ))
        rows = (part for some in batches for part in chosen_backend().read(self.layers[-1], some))
        return all(part is None or part.isfinite().all() for part in rows)


def _in_whole_blocks(group: CacheGroup) -> int | None:
    """The window that covers each block that vLLM keeps. It shares those, so a load must fill them to their start."""
    return group.window and group.window + (1 - group.window) % group.block_size


def _impl(name: str, layer: Attention | MLAAttention) -> Impl:
    """A tensor's shape does not tell its order: CPU_ATTN has the documented shape, and its own order inside it."""
    backend = layer.get_attn_backend()
    if not issubclass(backend, HalBackend):
        raise refusal(
            f"the attention backend {backend.get_name()} of {name}",
            "It does not know the order of the bytes in that backend's cache. Set HAL_VLLM=1, and if you set "
            "VLLM_PLUGINS, add kv_hal to it.",
        )
    if isinstance(layer, PrefillPrefixLMAttention):
        raise refusal(*NOT_CAUSAL)
    impl: Impl = layer.impl
    return impl
