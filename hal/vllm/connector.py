"""A KV connector that keeps vLLM's prompts in a prefix store. docs/vllm-connector.md says how to name it to vLLM."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole, KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

import hal
from hal.vllm._connector.cache import Cache
from hal.vllm._connector.identity import Identity
from hal.vllm._connector.metrics import Counters, Growth, growth
from hal.vllm._connector.scheduler import Hits, Job, Jobs, SchedulerSide
from hal.vllm._connector.setup import open_store, read_options, require_engine
from hal.vllm._support import AFTER_STEP, WORKERS, logger

__all__ = ["PrefixStoreConnector"]


class PrefixStoreConnector(SchedulerSide):
    """Saves vLLM's prompts in a prefix store, and loads them from it.

    Name it in vLLM's `KVTransferConfig`. vLLM makes one for its scheduler and one for each worker, and is the only
    caller of its methods.

    **Loading.** The scheduler never touches the store, so it may run in a process of its own. In one step each rank
    looks a prompt up and reads it into staging memory. The shortest hit counts, and it never covers the last token. In
    a later step the ranks copy it into vLLM's blocks, reading again whatever has left staging memory. The request runs
    only once every rank has said whether it filled the blocks, so no step ever reads a block whose load failed. vLLM
    computes such a hit instead, but still counts it as cached.

    **Saving.** A prompt is saved after its step has succeeded, unless the last layer's keys or values are not finite.
    One that comes in chunks is saved whenever it has grown by a sixteenth, and at its end, or after every step if the
    model has windows or recurrent layers. Computed tokens are always written, and those of a hit only if the store
    lacks them. So using a prefix brings back what the store has lost of it. The connector leaves old records in place
    when the model or vLLM changes, and when vLLM resets its caches.

    **Windows and recurrent layers.** vLLM's hybrid allocator stays on, so an engine holds as many sequences as it does
    without the connector. A window or a chunk saves every computed token, and loads only those that the next token
    sees. A recurrent layer saves the states that vLLM keeps at the end of a block: at the prompt's last, where it has
    seen prompts part, and where a step ends. They need prefix caching, which vLLM leaves off by default for a model
    with no attention at all.

    **Watching.** vLLM's log says when the store is reached, lost and back, and `hal store info` lists a model under its
    `served_model_name`. The counters are summed over an engine's ranks. They travel with its steps, so a write that
    ends in an idle engine shows at the next request.

    Args:
        vllm_config: The engine's configuration. Its `kv_connector_extra_config` holds the connector's options.
        role: Whether this instance serves the scheduler or a worker.
        kv_cache_config: vLLM's description of its cache.

    Raises:
        HalError: If an option is missing or wrong.
        UnsupportedError: If the connector cannot serve this model or these settings.
    """

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        self._options = read_options(vllm_config)
        require_engine(vllm_config)
        super().__init__(vllm_config, role, kv_cache_config)
        self._store: hal.PrefixStore | None = None
        self._due = Jobs()
        self._steps_done = 0
        self._ends: dict[str, int] = {}
        self._results = KVConnectorTransferResults()
        self._reported = hal.StoreStats()

    @property
    def requires_kv_delivery(self) -> bool:
        """False, because a prompt that is not saved is only a miss."""
        return False

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Takes vLLM's cache tensors, and refuses an attention backend whose byte order is unknown."""
        config = self._vllm_config
        self._cache = cache = Cache(config, self._groups, kv_caches)
        worker = WORKERS[config.instance_id]
        self._identity = Identity(config, worker.model_runner, self._options.model)
        self._store = open_store(config, self._options, self._identity.model, cache, get_tensor_model_parallel_rank())
        AFTER_STEP[worker] = self._after_step

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Carries out this step's loads and lookups."""
        assert self._store is not None
        self._due = jobs = self._identity.named(self._get_connector_metadata())
        ends = {job.request: job.start for job in (*jobs.loads, *jobs.lookups)}
        for job in (job for job in jobs.loads if job.named):  # before lookups take their room in staging memory
            ends[job.request] = self._load(self._store, job)
        for job in (job for job in jobs.lookups if job.named):
            ends[job.request] = self._find(self._store, job)

        moves_keys = bool(jobs.saves) or any(ends[job.request] > job.start for job in (*jobs.loads, *jobs.lookups))
        if (ends or jobs.saves) and not self._identity.holds(self._steps_done == jobs.earlier_steps, moves_keys):
            ends, jobs.saves = dict.fromkeys(ends, 0), []
        self._ends |= {job.request: ends[job.request] for job in jobs.lookups}
        self._results.finished_recving.update(job.request for job in jobs.loads)
        self._results.failed_recving.update(job.request for job in jobs.loads if ends[job.request] < len(job.tokens))

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, because a request runs only after its whole load."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Does nothing, because all layers are saved together after the step."""

    def wait_for_save(self) -> None:
        """Does nothing, because vLLM calls it even while a failed forward pass unwinds."""

    def build_connector_worker_meta(self) -> Hits | None:
        """This step's answers to the lookups, if there were any."""
        hits, self._ends = self._ends, {}
        return Hits(hits) if hits else None

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """The requests whose loads have ended, and those of them that fell short, which vLLM then computes."""
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def get_kv_connector_stats(self) -> Growth | None:
        """What this worker's store has counted since the last step."""
        then = self._reported
        self._reported = then if self._store is None else self._store.stats()
        return None if self._reported == then else growth(then, self._reported)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Growth:
        """The same, in the process that logs it."""
        return Growth(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Counters:
        """The counters that `/metrics` shows."""
        return Counters(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        """Writes what is still on its way to the store."""
        if self._store is not None:
            self._store.flush()

    def _after_step(self) -> None:
        """Saves the prompt tokens of a step that has succeeded, before its reply leaves the worker."""
        assert self._store is not None
        jobs, self._due = self._due, Jobs()
        self._steps_done += jobs.computes
        wait = not self._kv_transfer_config.is_kv_consumer  # a decoder asks as soon as a pure producer has replied
        for job in (job for job in jobs.saves if job.named):
            slots, states = self._cache.slots(job.blocks, 0, len(job.tokens)), self._cache.state_slots(job.states)
            if self._cache.finite(slots, job.start, states):
                self._store.save(job.tokens, slots, reused=job.reused, state_slots=states, wait=wait, **_keywords(job))
            else:
                logger.warning("The keys or values of request %r are not finite, so they are not saved.", job.request)

    def _find(self, store: hal.PrefixStore, job: Job) -> int:
        """A kernel's blocks may be smaller than vLLM's, and with windows or states a part of a hit need not be one."""
        end = store.find(job.tokens, **_keywords(job))
        while job.start < (whole := self._whole_blocks(end)) < end:
            end = store.find(job.tokens[:whole], **_keywords(job))
        return whole

    def _load(self, store: hal.PrefixStore, job: Job) -> int:
        slots, states = self._cache.slots(job.blocks, job.start, len(job.tokens)), self._cache.state_slots(job.states)
        return store.load(job.tokens, slots, state_slots=states, **_keywords(job))


def _keywords(job: Job) -> dict[str, Any]:
    return {"start": job.start, "adapter": job.adapter, "salt": job.salt}
