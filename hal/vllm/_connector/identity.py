"""What a request's keys depend on, besides its tokens and its salt. Only a worker knows, as it holds the weights."""

import contextlib
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import vllm
from vllm.config import LoRAConfig, VllmConfig
from vllm.distributed import get_tp_group
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.rotary_embedding import Phi3LongRoPEScaledRotaryEmbedding as LongRoPE
from vllm.v1.attention.backend import AttentionLayer

from hal.vllm._connector.scheduler import Job, Jobs
from hal.vllm._connector.settings import engine_settings, flattened
from hal.vllm._connector.weights import Weights, digest
from hal.vllm._support import logger

if TYPE_CHECKING:
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Identity:
    """Names the model and its adapters. All the ranks of an engine must make the same calls."""

    def __init__(self, config: VllmConfig, runner: "GPUModelRunner", label: str | None) -> None:
        """`label` is the user's `model`, which can only keep further engines apart."""
        model, parallel = runner.get_model(), config.parallel_config
        self._weights = Weights(model, get_tp_group().rank_in_group)
        self._adapters = Adapters(runner.lora_manager, config.lora_config) if config.lora_config else None
        # Such an engine computes with experts that other engines hold, so its own share does not name them.
        self._borrows_experts = config.model_config.is_moe and parallel.data_parallel_size > 1
        read_whole = self._weights.from_checkpoint and not parallel.enable_ep_weight_filter

        [weights] = _agreed([self._weights.name if read_whole or not self._borrows_experts else None])
        settings = engine_settings(config) | _built(model)
        self.model = digest(["vllm", vllm.__version__.partition("+")[0], label, weights, settings])
        logger.debug("The connector names the weights %s, and the settings %s.", weights, settings)
        self._known = weights is not None
        if not self._known:
            logger.warning("This engine does not use the prefix store, as it cannot read all its weights to name them.")
        self._borrows_experts &= parallel.enable_expert_parallel  # only then is an adapter read in part

    def named(self, jobs: Jobs) -> Jobs:
        """Fills in the jobs' adapters. One whose keys cannot be named is not `named`."""
        every = [*jobs.lookups, *jobs.loads, *jobs.saves] if self._known else []
        names = [self._adapter(job, first=index < len(jobs.lookups)) for index, job in enumerate(every)]
        for job, name in zip(every, _agreed(names) if any(job.lora for job in every) else names, strict=True):
            job.named, job.adapter = name is not None, job.lora and name
        return jobs

    def holds(self, steps_succeeded: bool, read_weights: bool) -> bool:
        """Whether the model's name still fits the keys. It never does again, as vLLM's own cache keeps wrong ones."""
        if self._known:
            sound = steps_succeeded and not (read_weights and self._weights.changed())
            self._known = _agreed(["" if sound else None]) != [None]
            if not self._known:
                cause = "The model has changed" if steps_succeeded else "A step has failed"
                logger.warning("%s, so this engine no longer uses the prefix store.", cause)
        return self._known

    def _adapter(self, job: Job, first: bool) -> str | None:
        if job.lora is None:
            return ""
        name = self._adapters.name(job.lora, first) if self._adapters and not self._borrows_experts else None
        if name is None:
            logger.warning_once(
                "The adapter %r does not use the prefix store, as its weights have changed or cannot be named.",
                job.lora.lora_name,
            )
        return name


class Adapters:
    """Knows LoRA adapters by the tensors that vLLM's manager has read for them.

    vLLM keeps weights by number, and prefixes by name and path. Once either has stood for two sets of weights, a
    request's blocks may hold keys of both, so it never names anything again.
    """

    def __init__(self, manager: "LRUCacheWorkerLoRAManager", settings: LoRAConfig) -> None:
        self._manager, self._settings = manager, settings
        self._names: dict[int | tuple[str, str], str | None] = {}
        self._read, self._add = manager._load_adapter, manager.add_adapter  # noqa: SLF001
        manager._load_adapter, manager.add_adapter = self._read_and_name, self._add_and_name  # noqa: SLF001

    def name(self, request: LoRARequest, before_it_runs: bool = False) -> str | None:
        """Of the weights with which a `LoRARequest` runs, or None if they are in doubt."""
        if before_it_runs and (request.load_inplace or request.lora_int_id not in self._manager.list_adapters()):
            try:  # adding it now could evict an adapter that the present step still needs
                self._read_and_name(request)
            except Exception as error:  # vLLM meets the same error when the request runs, and deals with it
                logger.warning("The connector could not read the adapter %r: %s", request.lora_name, error)
                return None
        return self._note((request.lora_name, request.lora_path), self._names.get(request.lora_int_id))

    def _read_and_name(self, request: LoRARequest) -> LoRAModel:
        adapter = self._read(request)
        for layer in (*adapter.loras.values(), *adapter.modules_to_save.values()):
            for name, value in vars(layer).items():
                if isinstance(value, torch.Tensor) and not value.is_pinned():  # it may map a file that is overwritten
                    vars(layer)[name] = value.clone()
        contents = {name: value for name, value in vars(adapter).items() if name != "id"}
        self._note(request.lora_int_id, digest(flattened(contents | {"lora_config": self._settings})))
        return adapter

    def _add_and_name(self, request: LoRARequest) -> object:
        added = self._add(request)
        self.name(request)  # a request that has no job still leaves its keys in vLLM's cache
        return added

    def _note(self, handle: int | tuple[str, str], name: str | None) -> str | None:
        if self._names.setdefault(handle, name) != name:
            self._names[handle] = None
        return self._names[handle]


def _built(model: torch.nn.Module) -> dict[str, Any]:
    """What the built model shows, and neither its weights nor its settings do."""
    from vllm.model_executor.models.llama4 import Llama4Attention  # it is slow to import, and a scheduler need not

    modules = list(model.modules())
    foreign = {type(each) for each in modules if type(each).__module__.split(".")[0] not in ("torch", "vllm")}
    files = set()
    for kind in foreign:
        with contextlib.suppress(TypeError, OSError):  # a class need not come from a file
            files.add(inspect.getfile(kind))
    scaled: list[AttentionLayer] = [each for each in modules if isinstance(each, Attention | MLAAttention)]
    tuned: list[Llama4Attention] = [each for each in modules if isinstance(each, Llama4Attention)]
    rotary: list[LongRoPE] = [each for each in modules if isinstance(each, LongRoPE)]
    return {
        "class": type(model).__qualname__,
        "code": sorted(digest(Path(file).read_bytes().hex()) for file in files),  # a checkpoint can bring some
        "scales": [[each._k_scale.tolist(), each._v_scale.tolist()] for each in scaled],  # noqa: SLF001
        # Layers work these out from max_model_len and the generation config, which are otherwise harmless.
        "attn_temperature_tuning": [bool(each.attn_temperature_tuning) for each in tuned],
        "use_long_rope": [bool(each.use_long_rope) for each in rotary],
    }


def _agreed(names: list[str | None]) -> list[str | None]:
    """For each name, one that covers every rank's, or None if any rank has none. Keys depend on all ranks' weights."""
    group = get_tp_group()
    by_rank = [names] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(by_rank, names, group=group.cpu_group)
    return [None if None in each else digest(sorted(set(each))) for each in zip(*by_rank, strict=True)]
