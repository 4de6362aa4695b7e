"""Loads a transformers checkpoint, and reads what it says about prompts, stopping and sampling."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from hal._cli.output import progress_bars
from hal._core.errors import HalError, summarise
from hal.models import _source
from hal.models._decoder import max_context

# Keys of a generation config, each with the value at which it does nothing.
_SAMPLING_KEYS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_KEYS_WITHOUT_FLAGS = {"num_beams": 1, "no_repeat_ngram_size": 0}
_SAMPLING_KEYS_WITHOUT_FLAGS = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
# A prompt may run past the model's context, with a warning, by this multiple of it and by no more tokens than this.
_MOST_EXCESS_CONTEXTS, _MOST_EXCESS_TOKENS = 3, 1 << 20
# A tokenizer takes hundreds of bytes for each character, so a text is counted in pieces. A cut may add a few tokens.
_PIECE_CHARACTERS, _TOKENS_OF_A_CUT = 1 << 16, 16


@contextlib.contextmanager
def _loading(name: str, quiet: bool) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    try:
        with progress_bars() as shown:
            if quiet or not shown:
                transformers.logging.disable_progress_bar()
            yield
    except Exception as error:
        raise HalError(f"Cannot load {name}. Give a model's folder or its hub name. ({summarise(error)})") from None


def load_tokenizer(name: str, quiet: bool) -> tuple[Any, int | None]:
    """The tokenizer, and the most tokens that the config says the model handles. No weights are read."""
    if Path(name).exists():
        if not Path(name, "config.json").is_file():
            raise HalError(f"{name} is not a folder with a config.json. Give a model's folder or its hub name.")
        _source.load(name)  # refuses a config that is past the limits
    with _loading(name, quiet):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config(decoder=True)
        context = max_context(lambda key: getattr(config, key, None))
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), context


def load_model(name: str, dtype: str | None, device: torch.device, quiet: bool) -> Any:
    """The model on its device. None of the checkpoint's own code runs."""
    dtype = dtype or ("float32" if device.type == "cpu" else "auto")
    with _loading(name, quiet):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if loading["missing_keys"]:  # transformers fills them with random numbers
        raise HalError(f"{name} lacks weights, such as {min(loading['missing_keys'])}. Give a whole causal model.")
    return model.to(device)


def refuse_huge_prompts(tokenizer: Any, prompts: Sequence[str], system: str | None, context: int | None) -> None:
    """Refuses a prompt that is far past the context, having tokenised little more than the limit."""
    most = context + min(_MOST_EXCESS_CONTEXTS * context, _MOST_EXCESS_TOKENS) if context else _MOST_EXCESS_TOKENS
    room = most - _count_tokens(tokenizer, system or "", most)
    for number, prompt in enumerate(prompts, 1):
        if _count_tokens(tokenizer, prompt, room) > room:
            name = "The prompt" if len(prompts) == 1 else f"Prompt {number}"
            limit = f"far past the model's context of {context:,}" if context else "the limit if a config states none"
            raise HalError(
                f"{name}{', with --system,' if system else ''} has more than {most:,} tokens, which is {limit}. "
                "Shorten it."
            )


def _count_tokens(tokenizer: Any, text: str, enough: int) -> int:
    """At least this many tokens are in the text. Counting stops once there are more than `enough`."""
    count = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        tokens = tokenizer(_valid_text(text[start : start + _PIECE_CHARACTERS]), add_special_tokens=False)["input_ids"]
        count += max(len(tokens) - _TOKENS_OF_A_CUT, 0) if start else len(tokens)
        if count > enough:
            break
    return count


def encode(tokenizer: Any, prompt: str, chat: bool, system: str | None) -> list[int]:
    """The prompt's token ids. A system prompt needs `chat`."""
    if not chat:
        return list(tokenizer(_valid_text(prompt))["input_ids"])
    if not tokenizer.chat_template:
        raise HalError(f"This model has no chat template. Drop {'--chat' if system is None else '--system'}.")
    if system is not None:
        _require_system_role(tokenizer)
    turns = _turns(system, prompt)
    return list(tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"])


def _turns(system: str | None, prompt: str) -> list[dict[str, str]]:
    texts = {"system": system, "user": prompt}
    return [{"role": role, "content": _valid_text(text)} for role, text in texts.items() if text is not None]


def _valid_text(argument: str) -> str:
    """Python keeps an argument's undecodable bytes as lone surrogates, which tokenizers refuse."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _require_system_role(tokenizer: Any) -> None:
    """Some templates refuse a system turn, and others leave it out without a word."""
    fix = "Drop --system, and put its text in the prompt."
    try:
        rendered = {tokenizer.apply_chat_template(_turns(system, "Hi"), tokenize=False) for system in ("One", "Two")}
    except Exception as error:
        raise HalError(f"This model's chat template refuses a system prompt ({summarise(error)}). {fix}") from None
    if len(rendered) == 1:
        raise HalError(f"This model's chat template ignores a system prompt. {fix}")


def stop_tokens(model: Any, tokenizer: Any, chat: bool) -> list[int]:
    """The model's EOS tokens. A chat also stops at the tokenizer's, since a fine-tune may name its own only there."""
    declared = model.generation_config.eos_token_id
    tokens = list(declared) if isinstance(declared, list | tuple) else [declared]
    if chat:
        tokens += [tokenizer.eos_token_id, getattr(tokenizer, "eot_token_id", None)]
    return [token for token in tokens if token is not None]


def overlong_prompts(most: int | None, prompts: Sequence[Sequence[int]], new_tokens: int) -> Iterator[str]:
    """A note if a sequence may outgrow the model's context. Most models then run on, and their text falls apart."""
    longest = max(map(len, prompts))
    if most is not None and longest + new_tokens > most:
        yield (
            f"The model's config says that it handles at most {most:,} tokens, but a prompt has {longest:,} and its "
            f"reply may add {new_tokens:,}. Text past the limit may be nonsense. "
            "Shorten the prompt, or lower --max-new-tokens."
        )


def unused_settings(config: Any, flags: Mapping[str, float | None]) -> Iterator[str]:
    """Notes on what a generation config asks for that the sampling flags neither follow nor overrule."""

    def unused(keys: Mapping[str, float]) -> dict[str, object]:
        asked = {key: getattr(config, key, None) for key in keys if flags.get(key) is None}
        return {key: value for key, value in asked.items() if value not in (None, keys[key])}

    wants_sampling = config.do_sample and flags["temperature"] != 0
    with_flags = unused((_SAMPLING_KEYS if wants_sampling else {}) | {"repetition_penalty": 1.0})
    if wants_sampling and all(flags[key] is None for key in _SAMPLING_KEYS):
        yield (
            "The model's generation config asks for sampling, but this run is greedy. "
            f"To follow the config, pass {_as_flags({'temperature': 1.0} | with_flags)}."
        )
    elif with_flags:
        yield f"The model's generation config has unused settings. To use them, pass {_as_flags(with_flags)}."
    for key, value in unused(_KEYS_WITHOUT_FLAGS | (_SAMPLING_KEYS_WITHOUT_FLAGS if wants_sampling else {})).items():
        yield f"The model's generation config sets {key} to {value}, which hal generate does not offer."


def _as_flags(settings: Mapping[str, object]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in settings.items())
