"""The connector in vLLM's scheduler. It never touches the store: it gives the workers jobs, and hears their answers."""

import math
from dataclasses import dataclass, field
from typing import Self

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from hal.vllm._connector.cache import StateBlocks, Tables, served_groups
from hal.vllm._releases import skips_connectors

# A save handles the prompt from its start, so it waits until it adds this share. That keeps the work linear.
_LEAST_GROWTH = 1 / 16


@dataclass
class Job:
    """The work on a request's `tokens` from `start` on. `blocks` are all that it has in vLLM."""

    request: str
    tokens: list[int]
    start: int
    blocks: Tables
    salt: str | None = None
    lora: LoRARequest | None = None
    reused: int = 0
    """For a save, the leading tokens that were a hit."""
    states: StateBlocks = field(default_factory=dict)
    named: bool = False
    """The workers can name its keys, and have filled in `adapter`. No other job reaches the store."""
    adapter: str | None = None


@dataclass
class Jobs(KVConnectorMetadata):
    """One step's work for every rank."""

    lookups: list[Job] = field(default_factory=list)
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    computes: bool = False
    """Whether the step runs any tokens."""
    earlier_steps: int = 0
    """How many steps did before it. vLLM counts their blocks as filled, even if one has failed."""


@dataclass
class Hits(KVConnectorWorkerMetadata):
    """The answers to one step's lookups: by request, the token at which the store's prefix ends."""

    ends: dict[str, int]

    def aggregate(self, other: Self) -> "Hits":
        """A token is a hit only if every rank has its heads."""
        return Hits({request: min(end, other.ends[request]) for request, end in self.ends.items()})


@dataclass
class _Prompt:
    request: Request
    saved: int = 0
    reused: int | None = None
    """Its hit, once it has run."""
    held: int = 0
    """The tokens that vLLM's own cache had, when it last asked for more."""
    admitted_at: int | None = None
    """How often the request had been preempted when it last got blocks."""

    def job(self, start: int, stop: int, blocks: Tables) -> Job:
        request, reused = self.request, self.reused or 0
        tokens = request.prompt_token_ids[:stop]
        return Job(request.request_id, tokens, start, blocks, request.cache_salt, request.lora_request, reused)


class SchedulerSide(KVConnectorBase_V1, SupportsHMA):
    """The half of the connector that decides what the workers look up, load and save."""

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer, model = vllm_config.kv_transfer_config, vllm_config.model_config
        self._groups = served_groups(vllm_config, kv_cache_config)
        self._block_size = math.lcm(*(group.block_size for group in self._groups))
        self._state_sizes = {number: group.block_size for number, group in enumerate(self._groups) if group.recurrent}
        # A window's blocks and a state are gone a step later, so their saves cannot wait.
        self._least_growth = _LEAST_GROWTH if all(group.keeps_all for group in self._groups) else 0
        self._most_lookups = vllm_config.scheduler_config.max_num_seqs
        self._loads, self._saves = transfer.is_kv_consumer, transfer.is_kv_producer
        # MEAN pooling, say, needs every token to run.
        self._loads &= model.pooler_config is None or model.is_prefix_caching_supported
        self._jobs = Jobs()
        self._prompts: dict[str, _Prompt] = {}
        self._hits: dict[str, int | None] = {}  # of requests that wait for blocks; None until the workers answer

    def on_new_request(self, request: Request) -> None:
        """Only a request whose keys follow from its token ids, adapter and salt is ever looked up or saved."""
        if not (request.mm_features or request.prompt_embeds is not None or request.resumable):
            self._prompts[request.request_id] = _Prompt(request)

    def request_finished_all_groups(self, request: Request, block_ids: Tables) -> tuple[bool, None]:
        """Forgets the request. vLLM may free its blocks at once, as they have already been copied."""
        self._prompts.pop(request.request_id, None)
        self._hits.pop(request.request_id, None)
        return False, None

    def reset_cache(self) -> bool:
        """Does nothing. vLLM calls it at each pause or sleep, and the workers notice if the weights have changed."""
        return True

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """The tokens that the store adds, or None while the workers look, and whether a load must come first."""
        prompt, computed = self._prompts.get(request.request_id), num_computed_tokens
        if prompt is None or not self._loads or skips_connectors(request):
            return 0, False
        most = self._whole_blocks(request.num_prompt_tokens - 1)  # the last token must run, to give logits
        if computed >= most or prompt.admitted_at == request.num_preemptions:  # a load that failed is not tried again
            return 0, False
        # Lookups read what they find, so they do not run far ahead of the requests that can be admitted.
        if request.request_id not in self._hits and len(self._hits) < self._most_lookups:
            self._hits[request.request_id] = None
            self._jobs.lookups.append(prompt.job(computed, most, ()))
        hit, prompt.held = self._hits.get(request.request_id), computed
        return (None, False) if hit is None else (max(0, hit - computed), hit > computed)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Takes the workers' answers to the lookups."""
        hits: Hits = connector_output.kv_connector_worker_meta or Hits({})
        for request_id in hits.ends.keys() & self._hits.keys():
            self._hits[request_id] = hits.ends[request_id]

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        """Schedules the load of `num_external_tokens` into the request's new blocks."""
        hit = self._hits.pop(request.request_id, None)
        if (prompt := self._prompts.get(request.request_id)) is not None:
            prompt.admitted_at = request.num_preemptions
            if hit and num_external_tokens:
                job = prompt.job(prompt.held, prompt.held + num_external_tokens, blocks.get_block_ids())
                job.states = self._states_at(job.blocks, len(job.tokens))
                self._jobs.loads.append(job)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        """The jobs so far, and saves of what the step adds to prompts."""
        jobs, state = self._jobs, scheduler_output.kv_connector_block_state
        jobs.computes = bool(scheduler_output.num_scheduled_tokens)
        self._jobs = Jobs(earlier_steps=jobs.earlier_steps + jobs.computes)
        for request_id, count in scheduler_output.num_scheduled_tokens.items() if self._saves else ():
            if (prompt := self._prompts.get(request_id)) is None:
                continue
            computed, length = prompt.request.num_computed_tokens, prompt.request.num_prompt_tokens
            if prompt.reused is None:
                prompt.reused = computed
            stop = min(computed + count, length)
            if prompt.saved < stop >= min(length, prompt.saved * (1 + self._least_growth)):
                job = prompt.job(prompt.saved, stop, state.get_block_ids(request_id))
                # A step leaves the state that it began with, and its last one, unless that has seen draft tokens.
                job.states = self._states_at(job.blocks, *(x for x in (computed, computed + count) if x <= stop))
                for group, block, end in state.boundary_state_offloads.get(request_id, ()):
                    if computed < end <= stop and not end % self._block_size:  # some kernels keep one in passing
                        job.states.setdefault(end, {})[group] = block
                jobs.saves.append(job)
                prompt.saved = stop
        return jobs

    def _states_at(self, blocks: Tables, *lengths: int) -> StateBlocks:
        """Where a step that ends with a block leaves its state."""
        ends, sizes = (end for end in lengths if end and not end % self._block_size), self._state_sizes.items()
        return {end: {group: blocks[group][end // size - 1] for group, size in sizes} for end in ends}

    def _whole_blocks(self, tokens: int) -> int:
        return tokens // self._block_size * self._block_size
