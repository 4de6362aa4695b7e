"""Gathers the prompts of `hal generate` from its arguments, from files and from stdin."""

import argparse
import io
import itertools
import os
import sys
import warnings

from hal._cli.output import Progress
from hal._core.errors import HalError

_STDIN = "-"
_MOST_BYTES = 16 << 20
_MOST_CHARACTERS_IN_ALL = 64 << 20


def gather_prompts(args: argparse.Namespace, progress: Progress) -> list[str]:
    """The arguments' prompts, and then those of the files. With neither, the prompt is what is piped in."""
    prompts, files = args.prompts or [], args.prompt_file or []
    if not prompts and not files:
        if sys.stdin is None or sys.stdin.isatty():
            raise HalError("There is no prompt. Give one after the model, pipe one in, or pass --prompt-file.")
        files = [_STDIN]
    if files.count(_STDIN) > 1:
        raise HalError("stdin holds only one prompt. Pass `--prompt-file -` once.")
    if _STDIN in prompts:
        warnings.warn("The prompt '-' is taken as text. To read stdin, pass `--prompt-file -`.", stacklevel=1)
    if _STDIN in files:
        progress.result("hal: reading the prompt from stdin")
    texts, characters = [], 0
    for text in itertools.chain(prompts, map(_read_prompt, files)):
        texts.append(text)
        characters += len(text) + len(args.system or "")
        if characters > _MOST_CHARACTERS_IN_ALL:
            raise HalError(
                f"The prompts have more than {_MOST_CHARACTERS_IN_ALL:,} characters in all, which is the limit. "
                "Shorten them, or give fewer at a time."
            )
    return texts


def _read_prompt(file: str) -> str:
    """The file's text, without the line ends that editors and `echo` put after it."""
    name = "stdin" if file == _STDIN else file
    try:
        content = _read_bytes(file)
    except OSError as error:
        raise HalError(f"Cannot read a prompt from {name}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise HalError(f"{name} is larger than {_MOST_BYTES >> 20} MiB, the limit for a prompt. Shorten it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise HalError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise HalError(f"{name} has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    if not text:
        raise HalError(f"{name} is empty, so there is no prompt. Put one there, or give one after the model.")
    return text


def _read_bytes(file: str) -> bytes:
    if file == _STDIN:
        return b"" if sys.stdin is None else sys.stdin.buffer.read(_MOST_BYTES + 1)
    with open(os.path.expanduser(file), "rb") as opened:
        return opened.read(_MOST_BYTES + 1)
