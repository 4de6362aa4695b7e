"""The connector in vLLM's scheduler. It never touches the store: it gives the workers jobs, and hears their answers."""

import dataclasses
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import Request

from hal.vllm._connector_jobs import SEGMENT_TOKENS, Hits, Job, Jobs, Segment, segments_of

_TRUSTED_SECONDS = 60.0


@dataclass
class _Prompt:
    request: Request
    segments: list[Segment]
    stored: int = 0
    """The leading tokens that need no saving."""
    admitted_at: int | None = None
    """How often the request had been preempted when it last got blocks."""

    def job(self, start: int, stop: int, blocks: list[int]) -> Job:
        segments = self.segments[start // SEGMENT_TOKENS : (stop - 1) // SEGMENT_TOKENS + 1]
        return Job(self.request.request_id, start, stop, segments, blocks, self.request.lora_request)


class _Saved:
    """The whole segments that were saved lately.

    To save a segment, a worker first reads what the store has of it. Without this record, every request that shares a
    long prefix in vLLM's own cache would read that prefix again. The store may drop a segment, so the record expires.
    """

    def __init__(self) -> None:
        self._times: OrderedDict[int, float] = OrderedDict()  # by hash, since a collision costs only a miss

    def rest_of(self, job: Job) -> Job:
        """The save without those segments. Its whole ones count as saved from now on."""
        now, rest = time.monotonic(), []
        while self._times and next(iter(self._times.values())) <= now - _TRUSTED_SECONDS:
            self._times.popitem(last=False)
        for segment in job.segments:
            name = hash((job.lora and job.lora.lora_int_id, segment.salt, *segment.tokens))
            if name not in self._times:
                rest.append(segment)
                if segment.start + SEGMENT_TOKENS <= job.stop:
                    self._times[name] = now
        return dataclasses.replace(job, segments=rest)


class SchedulerSide:
    """Decides what the workers look up, load and save."""

    def __init__(self, config: VllmConfig, block_size: int) -> None:
        self._block_size, self._most_lookups = block_size, config.scheduler_config.max_num_seqs
        self._loads, self._saves = config.kv_transfer_config.is_kv_consumer, config.kv_transfer_config.is_kv_producer
        self._loads &= config.model_config.is_prefix_caching_supported  # MEAN pooling, say, needs every token to run
        self._jobs, self._saved = Jobs(), _Saved()
        self._prompts: dict[str, _Prompt] = {}
        self._hits: dict[str, int | None] = {}  # of requests that wait for blocks; None until the workers answer

    def enter(self, request: Request) -> None:
        """Only a request whose keys follow from its token ids, adapter and salt is ever looked up or saved."""
        if not (request.mm_features or request.prompt_embeds is not None or request.resumable):
            segments = segments_of(request.prompt_token_ids, request.cache_salt)
            self._prompts[request.request_id] = _Prompt(request, segments)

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
                prompt.stored = max(prompt.stored, hit)
                self._jobs.loads.append(prompt.job(hit - to_load, hit, blocks))

    def take_jobs(self, step: Any) -> Jobs:
        """The jobs so far, and a save of whatever `step` adds to each prompt."""
        jobs, self._jobs = self._jobs, Jobs()
        for request_id, count in step.num_scheduled_tokens.items() if self._saves else ():
            if (prompt := self._prompts.get(request_id)) is None:
                continue
            stop = min(prompt.request.num_computed_tokens + count, prompt.request.num_prompt_tokens)
            if stop > prompt.stored:
                (blocks,) = step.kv_connector_block_state.get_block_ids(request_id)
                jobs.saves.append(self._saved.rest_of(prompt.job(prompt.stored, stop, blocks)))
                prompt.stored = stop
        return jobs

    def _whole_blocks(self, tokens: int) -> int:
        return tokens // self._block_size * self._block_size
