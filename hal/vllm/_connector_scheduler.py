"""The connector in vLLM's scheduler. It never touches the store: it gives the workers jobs, and hears their answers."""

from dataclasses import dataclass, field
from typing import Any, Self

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata
from vllm.v1.request import Request


@dataclass(frozen=True)
class Job:
    """The work on a request's `tokens` from `start` on. `blocks` are all that it has in vLLM."""

    request: str
    tokens: list[int]
    start: int
    blocks: list[int]
    salt: str | None = None
    lora: Any = None
    """The request's `LoRARequest`."""
    reused: int = 0
    """For a save, the leading tokens that this step did not compute."""
    named: bool = False
    """The workers can name its keys, and have filled in `adapter`. No other job reaches the store."""
    adapter: str | None = None


@dataclass
class Jobs(KVConnectorMetadata):
    """One step's work for every rank."""

    lookups: list[Job] = field(default_factory=list)
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)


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
    admitted_at: int | None = None
    """How often the request had been preempted when it last got blocks."""

    def job(self, start: int, stop: int, blocks: list[int], reused: int = 0) -> Job:
        request = self.request
        tokens = request.prompt_token_ids[:stop]
        return Job(request.request_id, tokens, start, blocks, request.cache_salt, request.lora_request, reused)


class SchedulerSide:
    """Decides what the workers look up, load and save."""

    def __init__(self, config: VllmConfig, block_size: int) -> None:
        self._block_size, self._most_lookups = block_size, config.scheduler_config.max_num_seqs
        self._loads, self._saves = config.kv_transfer_config.is_kv_consumer, config.kv_transfer_config.is_kv_producer
        self._loads &= config.model_config.is_prefix_caching_supported  # MEAN pooling, say, needs every token to run
        self._jobs = Jobs()
        self._prompts: dict[str, _Prompt] = {}
        self._hits: dict[str, int | None] = {}  # of requests that wait for blocks; None until the workers answer

    def enter(self, request: Request) -> None:
        """Only a request whose keys follow from its token ids, adapter and salt is ever looked up or saved."""
        if not (request.mm_features or request.prompt_embeds is not None or request.resumable):
            self._prompts[request.request_id] = _Prompt(request)

    def forget(self, request_id: str) -> None:
        self._prompts.pop(request_id, None)
        self._hits.pop(request_id, None)

    def stop(self) -> None:
        """Neither present requests nor later ones use the store."""
        self._loads = self._saves = False

    def matched(self, request: Request, computed: int) -> int | None:
        """How many tokens the store has after the `computed` ones, or None while that is not known."""
        prompt = self._prompts.get(request.request_id)
        if prompt is None or not self._loads or request.skip_reading_prefix_cache:
            return 0
        most = self._whole_blocks(request.num_prompt_tokens - 1)  # the last token must run, to give logits
        if computed >= most or prompt.admitted_at == request.num_preemptions:  # a load that failed is not tried again
            return 0
        # Lookups read what they find, so they do not run far ahead of the requests that can be admitted.
        if request.request_id not in self._hits and len(self._hits) < self._most_lookups:
            self._hits[request.request_id] = None
            self._jobs.lookups.append(prompt.job(computed, most, []))
        hit = self._hits.get(request.request_id)
        return None if hit is None else max(0, hit - computed)

    def hear(self, hits: Hits) -> None:
        """Takes the workers' answers to the lookups."""
        for request_id in hits.ends.keys() & self._hits.keys():
            self._hits[request_id] = self._whole_blocks(hits.ends[request_id])

    def admit(self, request: Request, blocks: list[int], to_load: int) -> None:
        """The request has its blocks, and the last `to_load` tokens of its hit are to be loaded into them."""
        hit = self._hits.pop(request.request_id, None)
        if (prompt := self._prompts.get(request.request_id)) is not None:
            prompt.admitted_at = request.num_preemptions
            if hit and to_load:
                self._jobs.loads.append(prompt.job(hit - to_load, hit, blocks))

    def take_jobs(self, step: Any) -> Jobs:
        """The jobs so far, and a save of whatever `step` adds to each prompt."""
        jobs, self._jobs = self._jobs, Jobs()
        for request_id, count in step.num_scheduled_tokens.items() if self._saves else ():
            if (prompt := self._prompts.get(request_id)) is None:
                continue
            computed = prompt.request.num_computed_tokens
            stop = min(computed + count, prompt.request.num_prompt_tokens)
            if stop > prompt.saved:
                (blocks,) = step.kv_connector_block_state.get_block_ids(request_id)
                jobs.saves.append(prompt.job(prompt.saved, stop, blocks, reused=computed))
                prompt.saved = stop
        return jobs

    def _whole_blocks(self, tokens: int) -> int:
        return tokens // self._block_size * self._block_size
