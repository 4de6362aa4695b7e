"""`hal backends` lists the backends, what each serves, and why any is unavailable."""

import argparse
import dataclasses
import json
import warnings
from typing import Any

from rich import box
from rich.table import Table

from hal import __version__
from hal._backend.registry import CONTRACT_VERSION, Offer, construct, discover, get_backend, why_unavailable
from hal._cli.output import print_table
from hal._core.errors import HalError, summarise


def run(args: argparse.Namespace) -> None:
    rows = [_row(offer) for offer in discover()]
    default = problem = None
    try:
        with warnings.catch_warnings(action="ignore"):
            default = get_backend().name
    except HalError as error:
        problem = str(error)
    if args.json:
        versions = {"version": __version__, "contract_version": CONTRACT_VERSION}
        report = {**versions, "default": default, "error": problem, "backends": rows}
        print(json.dumps(report, indent=2, default=str))
        return
    table = Table("backend", "status", "serves", box=box.SIMPLE_HEAD, show_lines=True, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in sorted(rows, key=lambda row: not row["available"]):
        facts = "".join(f"\n{name}: {fact}" for name, fact in row["details"].items())
        status = f"available on {row['device']}{facts}" if row["available"] else f"unavailable: {row['reason']}"
        table.add_row(row["name"], status, _summary(row["capabilities"]))
    print_table(table)
    print(f"Default: {default or f'none. {problem}'}")
    print(f"kv-hal: version {__version__}\nPlugin contract: version {CONTRACT_VERSION}")


def _row(offer: Offer) -> dict[str, Any]:
    row: dict[str, Any] = {"name": offer.name, "source": offer.source, "available": False, "reason": offer.error}
    row |= {"device": None, "priority": None, "details": {}, "capabilities": None}
    if offer.error is None:
        try:
            backend = construct(offer, {})
            row |= {"device": str(backend.device), "priority": backend.priority, "reason": why_unavailable(backend)}
            row["capabilities"] = dataclasses.asdict(backend.capabilities)
            if row["reason"] is None:
                row |= {"details": dict(backend.describe()), "available": True}
        except Exception as error:
            row["reason"] = summarise(error)
    return row


def _summary(declared: dict[str, Any] | None) -> str:
    if declared is None:
        return ""
    blocks = ", ".join(map(str, declared["block_sizes"] or ["any"]))
    multiples = f"multiples of {declared['head_dim_multiple']}" if declared["head_dim_multiple"] > 1 else ""
    largest = f"up to {declared['max_head_dim']}" if declared["max_head_dim"] else ""
    heads = f"{multiples} {largest}".strip() or "any"
    lines = (
        ", ".join(declared["dtypes"]),
        f"{', '.join(declared['layouts'])}; blocks: {blocks}; head size: {heads}",
        ", ".join(name for name, value in declared.items() if value is True),
    )
    return "\n".join(lines)
