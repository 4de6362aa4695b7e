"""Gives SGLang the attention backend `kv_hal`. SGLang calls `register` by itself."""

from collections.abc import Callable
from typing import Any

import hal

__all__: list[str] = []

_NAME = "kv_hal"
_RELEASE = "1.0.1"


def register() -> None:
    """The entry point, which SGLang runs in each of its processes. The rest is imported only if `kv_hal` is chosen."""
    import sglang

    if sglang.__version__.partition("+")[0].partition(".post")[0] != _RELEASE:
        _register_refusal(sglang.__version__)
        return

    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry

    choices.add_attention_backend_choices([_NAME])
    choices.add_draft_attention_backend_choices([_NAME])
    register_resolution_hook("handle_model_specific_adjustments")(_adjust_for_model)
    register_resolution_hook("handle_model_capability_adjustments")(_settle_options)
    HookRegistry.register("sglang.srt.runtime_context.publish", _start_worker)


def _chosen(args: Any) -> bool:
    """Goes by what the user gave, which SGLang keeps apart from what it resolves."""
    phases = args.prefill_attention_backend, args.decode_attention_backend, args.speculative_draft_attention_backend
    return _NAME in (args.attention_backend, *phases)


def _adjust_for_model(args: Any, sglangs_step: Callable[[Any], None]) -> None:
    if not _chosen(args):
        return sglangs_step(args)
    from hal.sglang._options import admitted

    with admitted(args):
        return sglangs_step(args)


def _settle_options(args: Any, sglangs_step: Callable[[Any], None]) -> None:
    """This is the last step at which SGLang may change the backend or its graphs."""
    sglangs_step(args)
    if _chosen(args):
        from hal.sglang._options import settle

        settle(args)


def _start_worker(_context: object, args: Any, *, role: str, **_: object) -> None:
    """A process publishes its options before it builds anything. Only a scheduler runs a model."""
    if role == "scheduler" and _chosen(args):
        from hal.sglang._backend import install

        install()


def _register_refusal(release: str) -> None:
    """SGLang would only log an error that was raised here, and would log it for those who never chose kv-hal too."""
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    def refuse(_runner: object) -> None:
        raise hal.UnsupportedError(
            f"kv-hal's adapter fits SGLang {_RELEASE}, but this is SGLang {release}. "
            "Install that release, or choose another --attention-backend."
        )

    add_attention_backend_choices([_NAME])
    register_attention_backend(_NAME)(refuse)
