"""SGLang's options: those that are refused before any worker starts, and those that the adapter sets."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

import hal
from hal.sglang import _NAME

logger = logging.getLogger(__name__)

_CHOICES = {
    # SGLang keeps its block formats' scales apart from the rows, and has int8 and fp8_ds_mla only for sparse attention.
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "speculative_algorithm": (None, "EAGLE", "EAGLE3", "STANDALONE", "NGRAM"),
}
_SPLIT_SEQUENCES = "It divides a sequence's attention among ranks."
_OWN_KERNELS = "It runs attention in kernels of its own."
# Options that must be off, or 1 if they are sizes.
_REFUSED = {
    "attn_cp_size": _SPLIT_SEQUENCES,
    "dcp_size": _SPLIT_SEQUENCES,
    "enable_prefill_cp": _SPLIT_SEQUENCES,
    "enable_cp_decode_attn_tp": _SPLIT_SEQUENCES,
    "enable_kv_cache_sharding": "It spreads a sequence's pages over ranks.",
    "attn_dp_size": "It pads each rank's batch to fit the others'. --dp-size gives whole replicas, which are served.",
    "enable_two_batch_overlap": "It interleaves the layers of two batches.",
    "enable_torch_compile": "It traces the model, and each step is planned in Python.",
    "enable_nvidia_megakernel": _OWN_KERNELS,
    "enable_amd_monokernel": _OWN_KERNELS,
    "enable_hisparse": "It is for sparse attention.",
    "enable_unified_memory": "Its slots are virtual.",
    "enable_page_major_kv_layout": "Its pages hold all layers together.",
    "prefill_only_disable_kv_cache": "Attention reads its keys from the cache.",
    "dllm_algorithm": "Diffusion models have masks of their own.",
    "enable_multi_layer_eagle": "Its drafts have a schedule of their own.",
    "speculative_draft_window_size": "It rewrites the draft model's tables.",
    "training_free_loop": "It rewrites the cache between the passes of a step.",
}
# SGLang lets these start only with a backend on a list of its own, since they need sinks, chunks or wide heads.
_LISTED_MODELS = ("GptOss", "Llama4", "Gemma4", "Exaone4", "ExaoneMoE", "ExaoneMoe")
_BACKEND_OPTIONS = "attention_backend", "prefill_attention_backend", "decode_attention_backend"


def refusal(what: str, *reasons: str) -> hal.UnsupportedError:
    """`reasons` are sentences."""
    sentences = f"kv-hal cannot serve {what}.", *reasons, "Another --attention-backend runs SGLang's own attention."
    return hal.UnsupportedError(" ".join(sentences))


@contextlib.contextmanager
def admitted(args: Any) -> Iterator[None]:
    """Passes for `triton` while SGLang looks for the backend on a model's list. Each layer is checked later."""
    if not model_config_of(args).hf_config.architectures[0].startswith(_LISTED_MODELS):
        yield
        return
    ours = [option for option in _BACKEND_OPTIONS if getattr(resolving_view(args), option) == _NAME]
    declare_resolution(args, _NAME, **dict.fromkeys(ours, "triton"))
    yield
    declare_resolution(args, _NAME, **dict.fromkeys(ours, _NAME))


def settle(args: Any) -> None:
    options = resolving_view(args)
    prefill, decode = attention_backends_of(options)
    if not prefill == decode == _NAME:
        raise refusal(
            f"only a part of the attention: prefill would run on {prefill}, and decode on {decode}",
            f"Pass --attention-backend {_NAME} alone. If you did, SGLang ties this model or an option to that backend.",
        )
    for option, choices in _CHOICES.items():
        if (value := getattr(options, option)) not in choices:
            raise refusal(f"{_flag(option)} {value}", f"It takes {', '.join(filter(None, choices))}.")
    for option, reason in _REFUSED.items():
        value = getattr(options, option)
        if value and (value is True or value != 1):
            raise refusal(_flag(option), reason)
    _switch_off_graphs(args)


def _switch_off_graphs(args: Any) -> None:
    graphs = resolving_view(args).cuda_graph_config
    for phase in Phase.ALL:
        if graphs[phase].backend == Backend.DISABLED:
            continue
        if (phase, "backend") in args._cuda_graph_config_locked:  # noqa: SLF001
            raise refusal(f"the CUDA graphs that were asked for in {phase}", "Each step is planned on the host.")
        logger.info("CUDA graphs are off for %s, because kv-hal plans each step on the host.", phase)
        graphs = with_phase(graphs, phase, backend=Backend.DISABLED)
    declare_resolution(args, _NAME, cuda_graph_config=graphs)


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
