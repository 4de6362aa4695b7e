"""Prints the report of `hal plan` for people to read."""

import textwrap
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Table

from hal._cli.budget import LONGEST_CONTEXT
from hal._cli.output import counted, print_table, size_text
from hal.models._model import ranges

Report = dict[str, Any]

_TEXT_WIDTH = 100
_TABLE_WIDTH = 200  # a table takes only what it needs, and no figure is ever cut
_FREED = "_windows_freed"
_LABELS = {
    "bytes_per_token": "bytes per token",
    "num_blocks": "blocks",
    "allocated_bytes": "bytes allocated",
    "bytes_per_sequence": "bytes per sequence",
    "state_bytes_per_sequence": "state bytes per sequence",
    "sequences": "sequences that fit",
    "memory_needed": "bytes needed",
    "longest_context": "longest context",
}


def print_plan(report: Report) -> None:
    print(_heading(report))
    if report["layers"]:
        print_table(_shape_table(report), _TABLE_WIDTH)
        print_table(_size_table(report), _TABLE_WIDTH)
    else:
        print("No layer keeps a KV cache: 0 bytes per token.")
        if report["state_bytes_per_sequence"]:
            print(f"A sequence's state takes {report['state_bytes_per_sequence']:,} bytes.")
        if report["sequences"] is not None:
            print(f"Sequences that fit: {report['sequences']:,}.")
    for sentence in (*_conclusions(report), *report["notes"]):
        print(textwrap.fill(sentence, _TEXT_WIDTH))


def _heading(report: Report) -> str:
    parts = [report["model_type"], f"one rank of {report['tp']}", f"blocks of {report['block_size']}"]
    if report["rotate"]:
        parts.append("rotated")
    if report["memory"]:
        parts.append(f"{report['memory']:,} bytes")
    if report["context"]:
        parts.append(f"{report['context']:,} tokens a sequence")
    if report["requested_sequences"]:
        parts.append(counted(report["requested_sequences"], "sequence"))
    if report["step_tokens"] > 1:
        parts.append(f"{report['step_tokens']:,} tokens a step")
    return ", ".join(parts)


def _shape_table(report: Report) -> Table:
    table = Table("layers", "window", f"key ({report['layers'][0]['layout']})", "value", box=box.SIMPLE_HEAD)
    for kind in report["layers"]:
        which = textwrap.shorten(f"{len(kind['indices'])}: {ranges(kind['indices'])}", 30, placeholder=" ...")
        key, value = (
            str(tuple(kind[name]) or "none").replace("None", "blocks") for name in ("key_shape", "value_shape")
        )
        window = f"chunks of {kind['chunk']}" if kind["chunk"] else str(kind["window"] or "none")
        if (tokens := kind["spec"]["tokens_per_entry"]) > 1:
            window = f"none, a row for {tokens} tokens"
        table.add_row(which, window, key, value)
    return table


def _size_table(report: Report) -> Table:
    keys, values = report["dtype"], report["value_dtype"]
    columns = {keys if keys == values else f"{keys} keys\n{values} values": report} | report["quantised"]
    table = Table("", box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right")
    for key, label in _LABELS.items():
        if _is_wanted(report, key):
            table.add_row(label, *(_cell(sizes, key) for sizes in columns.values()))
            if _has_windows(report) and key + _FREED in report:
                table.add_row("  with windows freed", *(_cell(sizes, key + _FREED) for sizes in columns.values()))
    return table


def _is_wanted(report: Report, key: str) -> bool:
    """Whether a figure is known, and tells the user something that they did not give."""
    if key == "state_bytes_per_sequence":
        return bool(report[key])
    given = {"memory_needed": report["memory"], "longest_context": report["context"]}.get(key)
    return report[key] is not None and (given is None or report["requested_sequences"] is not None)


def _has_windows(report: Report) -> bool:
    return any(kind["window"] or kind["chunk"] for kind in report["layers"])


def _cell(sizes: Report, key: str) -> str:
    return "no limit" if key.startswith("longest") and sizes[key] == LONGEST_CONTEXT else f"{sizes[key]:,}"


def _conclusions(report: Report) -> Iterator[str]:
    """The answers in words. They are for the first column, with windows freed, as a `KVCache` holds it."""
    memory, context, most = report["memory"], report["context"], report["max_context"]
    needed, longest = report["memory_needed" + _FREED], report["longest_context" + _FREED]
    sequences = counted(report["requested_sequences"] or 1, "sequence")
    opening = "With windows freed, the" if _has_windows(report) else "The"
    if needed and _is_wanted(report, "memory_needed"):
        length = f" of {counted(context, 'token')}" if context else ""
        verdict = "" if memory is None else ", which fits" if needed <= memory else ", which does not fit"
        yield f"{opening} cache for {sequences}{length} takes {size_text(needed)}{verdict}."
    if not report["layers"]:
        return
    if (fitting := report["sequences" + _FREED]) is not None:
        yield f"{opening} memory holds {counted(fitting, 'sequence')} of {counted(context, 'token')}."
    if _is_wanted(report, "longest_context"):
        if longest == LONGEST_CONTEXT:
            yield f"{opening} memory holds {sequences} of any length."
        elif longest:
            yield f"{opening} longest context for {sequences} is {counted(longest, 'token')}."
        else:
            yield f"The memory is too small for {sequences} of even 1 token."
    if most is not None and (context or longest or 0) > most:
        yield f"The config says that the model itself handles at most {most:,} tokens."
    if memory is None and context is None:
        yield "Pass --memory to find what fits, or --context to find the memory that it takes."
