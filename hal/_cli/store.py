"""`hal store` looks into a prefix store, checks it, and deletes from it. It never imports torch."""

import argparse
import contextlib
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from hal._cli.output import Progress, counted, print_table, size_text
from hal._core.errors import HalError
from hal._core.values import show
from hal._store.backend import open_backend
from hal._store.catalog import Item, emptied, shown_name, surplus, tenant_id
from hal._store.folder import ROOT, FolderBackend
from hal._store.records import are_sound

_UNKNOWN = "unknown"
_TIMEOUT_SECONDS = 10
_READ_BYTES = 16 << 20
_BATCH = 500  # engines wait while a server deletes a batch
_MOST_WRITERS = 1024


def run(args: argparse.Namespace) -> int:
    store = _Store(args.store, Progress(args.quiet))
    try:
        report = {"info": _info, "verify": _verify, "prune": _prune, "clear": _delete}[args.action](store, args)
    except OSError as error:
        reason = str(error) or f"it did not answer within {_TIMEOUT_SECONDS} s"
        raise HalError(f"The prefix store at {store.backend.description} failed: {reason}") from None
    if args.json:
        print(json.dumps(report, indent=2))
    return 1 if report.get("damaged") else 0


class _Store:
    """A storage backend's long jobs, with their progress."""

    def __init__(self, place: str, progress: Progress) -> None:
        self.backend, self._progress = open_backend(place, None, _TIMEOUT_SECONDS), progress
        if not isinstance(self.backend, FolderBackend):
            return
        folder = os.path.realpath(self.backend.folder)
        if not os.path.exists(folder):
            shown = "of that name" if "@" in place or "password" in place else self.backend.description
            raise HalError(f"There is no folder {shown}. Pass the folder or the redis:// URL that the engines use.")
        if os.path.basename(folder) == ROOT and not os.path.exists(os.path.join(folder, ROOT)):
            raise HalError(f"{ROOT} is the inside of a store. Pass the folder that holds it, as the engines do.")
        if not os.path.exists(os.path.join(folder, ROOT)):
            _warn(f"No engine has stored anything in {self.backend.description}. Is that the folder that they use?")

    def scan(self) -> list[Item]:
        items = []
        for item in self.backend.scan():
            items.append(item)
            if not len(items) % _BATCH:
                self._progress.count(f"listing, {len(items):,} so far")
        return items

    def models(self, items: list[Item]) -> dict[str, list[str]]:
        """The names of each model's id. Its writers may have given it several."""
        names = {}
        for group in (item for item in items if item.kind == "group"):
            texts = self.backend.members(group.name, _MOST_WRITERS, use=False)
            names[group.model] = sorted({name for text in texts if (name := _model_in(text))})
        return names

    def damaged(self, items: list[Item]) -> list[Item]:
        records, found, done = _records(items), list[Item](), 0
        by_size = defaultdict(list)
        for record in records:
            by_size[record.nbytes].append(record)
        for nbytes, alike in by_size.items():
            for batch in _batches(alike, min(_BATCH, _READ_BYTES // (nbytes + 1) + 1)):
                found += self._damaged(batch, nbytes)
                self._progress.count(f"checking, {(done := done + len(batch)):,} of {counted(len(records), 'record')}")
        return found

    def _damaged(self, records: list[Item], nbytes: int) -> Iterator[Item]:
        names, rows = [record.name for record in records], np.empty((len(records), nbytes), np.uint8)
        sizes, others = self.backend.read(names, rows), defaultdict(list)
        for record, true_size, is_sound in zip(records, sizes, are_sound(names, sizes, rows), strict=True):
            if true_size not in (None, nbytes):  # a server's listing may be inexact
                others[true_size].append(record)
            elif is_sound is False:
                yield record
        for true_size, alike in others.items():
            for batch in _batches(alike, _READ_BYTES // ((true_size or 0) + 1) + 1):
                yield from self._damaged(batch, true_size or 0)

    def remove(self, items: list[Item]) -> None:
        for number, batch in enumerate(_batches(items, _BATCH)):
            self._progress.count(f"deleting, {number * _BATCH:,} of {len(items):,}")
            self.backend.remove(batch)


def _info(store: _Store, args: argparse.Namespace) -> dict[str, Any]:
    items, by_model = store.scan(), defaultdict(list)
    names, now = store.models(items), time.time_ns()
    for record in _records(items):
        by_model[record.model].append(record)
    rows: list[dict[str, Any]] = []
    for model, records in sorted(by_model.items(), key=lambda each: -_totals(each[1])["bytes"]):
        ages = [max(0, now - pick(record.used for record in records)) / 1e9 for pick in (max, min)]
        row: dict[str, Any] = {"id": model or None, "model": next(iter(names.get(model, ())), None), **_totals(records)}
        rows.append(row | {"newest_seconds": ages[0], "oldest_seconds": ages[1]})
    used, limit = sum(item.cost for item in items), store.backend.limit()
    report: dict[str, Any] = {**_totals(items), "used_bytes": used, "limit_bytes": limit, "models": rows}
    if not args.json:
        table = Table("model", "id", "records", "size", "last used", "oldest", box=box.SIMPLE_HEAD, pad_edge=False)
        table.columns[0].overflow = "fold"
        for column in table.columns[1:]:
            column.no_wrap, column.justify = True, "right"
        for row in rows:
            name = _printable(row["model"] or _UNKNOWN)
            times = _age(row["newest_seconds"]), _age(row["oldest_seconds"])
            table.add_row(name, row["id"] or "-", f"{row['records']:,}", size_text(row["bytes"]), *times)
        if rows:
            print_table(table, None if sys.__stdout__ and sys.__stdout__.isatty() else 2000)
        within = "the default limit" if limit is None else f"a limit of {size_text(limit)}"
        print(f"The store holds {_amount(items)}, and uses {size_text(used)} of {within}.")
    return report


def _verify(store: _Store, args: argparse.Namespace) -> dict[str, Any]:
    damaged = store.damaged(items := store.scan())
    if not args.json:
        for record in damaged:
            print(f"damaged: {record.address.removesuffix(f' {record.nbytes}')}")
        verdict = (
            f"Damaged: {len(damaged):,}. Delete them with `hal store prune --damaged`." if damaged else "All sound."
        )
        print(f"Checked {_amount(items)}. {verdict}")
    return {**_totals(items), "damaged": [record.name for record in damaged]}


def _prune(store: _Store, args: argparse.Namespace) -> dict[str, Any]:
    if not _has_condition(args) and args.to_size is None:
        raise HalError(
            "Say what to delete: --model, --salt, --older-than, --damaged or --to-size. `clear` deletes all."
        )
    return _delete(store, args)


def _delete(store: _Store, args: argparse.Namespace) -> dict[str, Any]:
    going = _chosen(store, args)
    if _records(going) and not (args.yes or args.dry_run):
        question = f"elete {_amount(going)} from the prefix store at {store.backend.description}"
        if not (sys.stdin and sys.stdin.isatty()):
            raise HalError(f"This would d{question}, and there is no terminal to ask on. Pass --yes to go ahead.")
        print(f"D{question}? [y/N] ", end="", file=sys.stderr)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise HalError("Nothing was deleted.")
        going = _chosen(store, args)  # engines have gone on meanwhile
    if not args.dry_run:
        store.remove(going)
    if not args.json:
        print(f"{'Would delete' if args.dry_run else 'Deleted'} {_amount(going)}.")
    return {**_totals(going), "deleted": not args.dry_run}


def _chosen(store: _Store, args: argparse.Namespace) -> list[Item]:
    """Tails come before their starts, so that an interrupted deletion leaves a useful store."""
    items = store.scan()
    if args.action == "clear":
        return surplus(items, -1)
    if not _has_condition(args):
        return surplus(items, args.to_size)
    meeting = [item for item in items if item.has_rows]
    if args.model:
        models = _ids(args.model, store.models(items), {item.model for item in meeting})
        meeting = [item for item in meeting if item.model in models]
    if args.salt:
        salts = {(x, tenant_id(x, salt)): salt for x in {item.model for item in meeting} for salt in args.salt}
        meeting = [item for item in meeting if (item.model, item.tenant) in salts and item.model]
        found = {salts[item.model, item.tenant] for item in meeting}
        for number, salt in enumerate(args.salt, 1):
            if salt not in found:  # a salt is a secret, so it is not shown
                _warn(f"No record has such a salt (number {number} of --salt). It must be exact, with its spaces.")
    old = sum(not record.model for record in _records(items))
    if old and (args.salt or (args.model and _UNKNOWN not in args.model)):
        _warn(
            f"Records of version 1 tell neither model nor salt, so {old:,} stay. "
            f"`hal store prune --model {_UNKNOWN}` deletes them all."
        )
    if args.older_than is not None:
        before = time.time_ns() - args.older_than * 1e9
        meeting = [item for item in meeting if item.used < before]
    going = surplus(store.damaged(meeting) if args.damaged else meeting, -1 if args.to_size is None else args.to_size)
    return going + emptied({*items} - {*going})


def _has_condition(args: argparse.Namespace) -> bool:
    return bool(args.model or args.salt or args.damaged or args.older_than is not None)


def _ids(wanted: list[str], names: dict[str, list[str]], present: set[str]) -> set[str]:
    """The models with these names or ids. A text that is not exact may be as `info` shows it, or have stray spaces."""
    known = defaultdict(set)
    for model in {*names, *present}:
        for name in (model or _UNKNOWN, *(names.get(model) or [_UNKNOWN])):
            known[name].add(model)
    found: set[str] = set()
    for text in map(shown_name, wanted):
        alike = [text] if text in known else [x for x in known if text.strip() in (x.strip(), _printable(x).strip())]
        if not alike:
            raise HalError(f"The store has no model {show(text)}. `hal store info` shows their names and ids.")
        if len(alike) > 1:
            raise HalError(f"{show(text)} could be any of the models {show(alike)}. Give an exact name, or an id.")
        found |= known[alike[0]]
    return found


def _printable(name: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in name)


def _warn(text: str) -> None:
    print(f"hal: warning: {text}", file=sys.stderr)


def _model_in(member: bytes) -> str | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # it is damaged, or of version 1
        return str(json.loads(member)["model"])
    return None


def _records(items: list[Item]) -> list[Item]:
    return [item for item in items if item.kind == "record"]


def _totals(items: list[Item]) -> dict[str, int]:
    records = _records(items)
    return {"records": len(records), "bytes": sum(record.nbytes for record in records)}


def _amount(items: list[Item]) -> str:
    totals = _totals(items)
    return f"{counted(totals['records'], 'record')} ({size_text(totals['bytes'])})"


def _age(seconds: float) -> str:
    unit, name = next(
        each for each in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if max(2, seconds) >= 2 * each[0]
    )
    return f"{int(seconds // unit):,} {name} ago"


def _batches(items: list[Item], count: int) -> Iterator[list[Item]]:
    return (items[at : at + count] for at in range(0, len(items), count))
