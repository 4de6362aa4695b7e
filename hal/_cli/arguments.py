"""The flags of the `hal` command. This imports nothing slow, so that help and usage errors come at once."""

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from hal import __version__
from hal._core import values
from hal._core.errors import HalError
from hal._core.formats import FLOATS, FORMATS, dtype_name

_SIZE_UNITS = "40GiB and 40g are powers of 1024, and '40 GB' of 1000"
_LEAST = {"max_new_tokens": 0} | dict.fromkeys(
    ("context", "sequences", "step_tokens", "tp", "block_size", "max_batch_tokens", "evict_to_tokens"), 1
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE = re.compile(
    r"(\d{1,12}(?:\.\d{0,9})?|\.\d{1,9})\s*([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)", re.ASCII
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes misplaced arguments, and a URL may hold a password."""
        super().error(re.sub(r"(?<=:/).*@|(?<=password=)[^&'\s]*", "***", message, flags=re.DOTALL))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The library would refuse a bad size or format too, but only once torch and the model have loaded."""
    args = build_parser().parse_args(argv)
    for name, given in vars(args).items():
        if given is None:
            continue
        if name in _LEAST:
            values.integer(f"--{name.replace('_', '-')}", given, _LEAST[name])
        elif name == "memory":
            args.memory = values.parse_bytes("--memory", given)
        elif name == "to_size":
            args.to_size = values.parse_bytes("--to-size", given, least=0)
        elif name == "older_than":
            args.older_than = _seconds(given)
        elif name.endswith("dtype"):
            dtype_name(given)
    return args


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hal", description="A paged KV cache and attention, on any device.")
    parser.add_argument("--version", action="version", version=f"kv-hal {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("--json", action="store_true", help="print one JSON object")
        return added

    command("backends", "List the backends, what each serves, and why any is unavailable.")
    _add_generate_flags(command("generate", "Generate text with a transformers model on a paged cache."))
    _add_plan_flags(command("plan", "Size a model's cache: the memory it needs, or the sequences or context that fit."))
    summary = "Look into a prefix store, check it, or delete from it. Engines may go on using it."
    _add_store_commands(commands.add_parser("store", help=summary, description=summary))
    return parser


def _add_store_commands(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    summaries = {
        "info": "Show the size, age and records of each model.",
        "verify": "Check every record's checksum. The exit status is 1 if any is damaged.",
        "prune": "Delete the records that meet all the given conditions. --model and --salt may be repeated.",
        "clear": "Delete all records.",
    }
    for name, summary in summaries.items():
        add = actions.add_parser(name, help=summary, description=summary).add_argument
        add("store", help="a folder or a redis:// URL; HAL_REDIS_PASSWORD can give the password")
        if name == "prune":
            add("--model", action="append", metavar="NAME", help="of this model, by a name or id that info shows")
            add("--salt", action="append", metavar="TEXT", help="of the tenant with exactly this salt")
            add("--older-than", metavar="AGE", help="not used for this long, such as 30s, 90m, 12h, 7d or 2w")
            add("--damaged", action="store_true", help="whose checksum fails")
            add("--to-size", metavar="SIZE", help=f"only the least recently used, until SIZE is left; {_SIZE_UNITS}")
        if name in ("prune", "clear"):
            add("-y", "--yes", action="store_true", help="do not ask")
            add("--dry-run", action="store_true", help="only say what would be deleted")
        add("--json", action="store_true", help="print one JSON object")
        add("-q", "--quiet", action="store_true", help="show no progress")


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] model [prompt ...]"
    add = parser.add_argument
    parser.epilog = (
        "The first reply streams, and each other follows once those before it have ended. A reply stops at an EOS of "
        "the model's generation config, and in a chat also at the tokenizer's eos_token and eot_token. Other special "
        "tokens are printed. A tokenizer that is not built on the tokenizers library cannot stream. In a file or "
        "stdin, CRLF is read as a newline."
    )
    add("model", help="a hub name or a folder")
    # With nargs="*", argparse would refuse prompts that follow a flag.
    prompts = add("prompts", nargs="+", metavar="prompt", help="several run as a batch; with none, stdin is the prompt")
    prompts.required = False
    add("-q", "--quiet", action="store_true", help="print only warnings and errors on stderr")

    add = parser.add_argument_group("prompts and replies").add_argument
    add(
        "--prompt-file",
        action="append",
        metavar="FILE",
        help="one more prompt: a whole UTF-8 file, less a BOM and final line ends; - is stdin; may be repeated",
    )
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--system", metavar="TEXT", help="a system prompt, if the chat template takes one; implies --chat")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="the most tokens in a reply (default: 64)")

    add = parser.add_argument_group("sampling", "Decoding is greedy unless a flag here says otherwise.").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 0, or 1 with any of the next three)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens whose probabilities reach P")
    add("--min-p", type=float, metavar="P", help="drop tokens less than P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourage tokens that have appeared")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")

    add = parser.add_argument_group("device and cache").add_argument
    add("--backend", metavar="NAME", help="default: HAL_BACKEND, or else the best that is available")
    add("--device", help="such as cuda:1 (default: the backend's)")
    default = "float32 on a CPU, else as saved"
    add("--dtype", type=_model_dtype, choices=FLOATS, help=f"the model's dtype (default: {default})")
    _add_format_flags(add, "--kv-dtype")
    add("--kv-scales", choices=("layer", "token"), help="default: layer for fp8 and nvfp4, and token for integers")
    add("--block-size", type=int, default=16, metavar="N", help="tokens in a block (default: 16)")
    add("--memory", metavar="SIZE", help="the cache's size, such as 2GiB (default: what the prompts need)")
    add("--max-batch-tokens", type=int, metavar="N", help="the most tokens in one step (default: 1024)")
    add("--evict-to-tokens", type=int, metavar="N", help="after the prompt, keep N keys a head on average")
    add("--prefix-store", metavar="PLACE", help="a folder or a redis:// URL that keeps prefixes between runs")


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config.json, its folder, or a hub name")

    add = parser.add_argument_group("the question", "Give any two of these, and the plan finds the third.").add_argument
    add("--memory", metavar="SIZE", help=f"bytes for the cache on one rank; {_SIZE_UNITS}")
    add("--context", type=int, metavar="N", help="tokens in a sequence, with its prompt and its reply")
    add("--sequences", type=int, metavar="N", help="sequences held at once (default: 1)")

    add = parser.add_argument_group("the cache").add_argument
    _add_format_flags(add, "--dtype")
    add("--tp", type=int, default=1, metavar="N", help="tensor-parallel ranks; every figure is for one of them")
    add("--block-size", type=int, default=16, metavar="N", help="tokens in a block (default: 16)")
    add(
        "--step-tokens",
        type=int,
        default=1,
        metavar="N",
        help="the most tokens that a sequence gains in a step, which its windows must also hold (default: 1)",
    )


def _add_format_flags(add: Callable[..., object], dtype_flag: str) -> None:
    formats = ", ".join(f"{x.name} ({x.aliases[0]})" if x.aliases else x.name for x in FORMATS.values())
    add(dtype_flag, type=_unless_auto, metavar="DTYPE", help=f"the cache's format: {formats} (default: the model's)")
    add("--value-dtype", type=_unless_auto, metavar="DTYPE", help="another format for the values (default: the keys')")
    add("--rotate", action="store_true", help="store rows rotated, which makes int8 and four-bit formats more accurate")


def _seconds(age: str) -> float:
    if not (found := _AGE.fullmatch(age.strip().lower())) or age.strip().endswith("M"):  # that could be months
        raise HalError(f"--older-than is {values.show(age)}, which is no age. Write it as 30s, 90m, 12h, 7d or 2w.")
    return float(found[1]) * _SECONDS[found[2][0]]


def _unless_auto(dtype: str) -> str | None:
    return None if dtype.strip().lower() == "auto" else dtype


def _model_dtype(dtype: str) -> str:
    with contextlib.suppress(HalError):  # argparse then lists the choices
        return dtype_name(dtype)
    return dtype
