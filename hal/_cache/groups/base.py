"""What every kind of layer answers for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from hal._cache.batch import Batch
from hal._cache.blocks import BlockPool
from hal._cache.buffers import Buffers
from hal._cache.eviction import Eviction
from hal._cache.request import Request, Task
from hal._cache.tables import BlockTable, pages_in
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.prefix_keys import digest
from hal._store.prefixes import StoredPrefixes, StoredPrompt
from hal._store.records import Record
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import LayerMatch

Length = TypeVar("Length", int, npt.NDArray[np.int64])
State = dict[str, torch.Tensor]
"""One recurrent layer's fields, by name."""
Known = Callable[[bytes], bool]
"""Whether the pages with a key can be had."""
Deferred = Callable[[], Sequence[Task]]
"""Works out a further change once a call has taken effect. It may find no room, which costs the call nothing."""


class CacheGroup(ABC):
    """Layers of one kind, whose pages come and go together. It holds their block tables and all other state of theirs.

    Lengths count a request's tokens. Only the group knows how many entries those make, and which it still needs.
    A method that returns tasks changes no request until they run.
    """

    expires: ClassVar[bool] = False
    """Old entries stop being needed as a request grows."""
    fields: tuple[Field, ...] = ()
    """What its pages keep for each entry, besides keys and values."""

    def __init__(self, lists: dict[int, range], width: int, size: int, max_truncate: int) -> None:
        self.lists = lists
        """For each of its attention layers, which of a block table's lists that layer reads."""
        self.width, self.size, self.span = width, size, size
        """A block table's lists, and the entries and the tokens in a page."""
        self.max_truncate = max_truncate
        self.tables: dict[Request, BlockTable] = {}

    def join(self, number: int, hash_unit: int, resume_unit: int) -> None:
        """Tells it its index among a pool's groups, and the units that `Geometry` works out from them all."""
        self.number, self.hash_unit, self.resume_unit = number, hash_unit, resume_unit
        self.tag = number.to_bytes(4, "little")
        """The suffix of its prefixes' keys, which tells them from those of other groups."""

    # The rule of its kind. These need no device.

    def entries(self, length: Length) -> Length:
        """How many entries `length` tokens make."""
        return length

    def first_needed(self, length: Length) -> Length:
        """The first entry that a request needs in order to go on from `length` tokens."""
        return length * 0

    def first_column(self, length: Length) -> Length:
        """The first page that a request keeps, so that it can go back by `max_truncate` tokens."""
        return self.first_needed(not_negative(length - self.max_truncate)) // self.size

    def peak_columns(self, length: int, step_tokens: int) -> int:
        """The most pages that a list holds as it grows to `length`, by at most `step_tokens` at a time."""
        return cdiv(self.entries(length), self.size)

    def peaks(self, prompt: int, new: int, chunk: int, eviction: Eviction | None) -> tuple[int, int]:
        """The same during a prompt that runs in chunks, and during the `new` tokens after it."""
        return self.peak_columns(prompt, chunk), self.peak_columns(prompt + new, 1)

    # Prefixes.

    @property
    def lasts(self) -> bool:
        """Whether a longer hit needs every key that a shorter one does."""
        return not self.expires

    @property
    def hit_unit(self) -> int:
        """A hit is a multiple of this many tokens."""
        return self.span

    def key_end(self, column: int, length: int) -> int:
        """How many tokens a column's key covers, in a hit of `length` tokens."""
        return (column + 1) * self.span

    def key(self, request: Request, column: int, length: int = 2**62) -> bytes:
        """A column's key in a hit, and by default a full column's. The tokens that it covers must be known."""
        return digest(request, self.hash_unit, self.key_end(column, length)) + self.tag

    def gaps(self, request: Request, known: Known, length: int) -> Iterator[int]:
        """For each key that a hit of `length` tokens lacks, the last token that the key covers."""
        return self._gaps(request, known, length, self.hit_columns(length))

    def _gaps(self, request: Request, known: Known, length: int, columns: Iterable[int]) -> Iterator[int]:
        return (self.key_end(x, length) - 1 for x in columns if not known(self.key(request, x, length)))

    def longest_hit(self, request: Request) -> int:
        """The most tokens of its prompt that may come from a prefix. The last must run, to give logits."""
        return request.prompt_length - 1

    def hit_columns(self, length: int) -> range:
        """The columns that a hit of `length` tokens needs."""
        return range(self.first_column(length), cdiv(length, self.span))

    def passed_columns(self, before: int, now: int) -> range:
        """The columns that a hit needed at one length, and no longer does at a later one."""
        return range(self.hit_columns(before).start, self.hit_columns(now).start)

    def passing_keys(self, request: Request, length: int) -> list[bytes]:
        """Unless it `lasts`: the keys of a hit that a longer one may do without, the last first."""
        return [self.key(request, column) for column in reversed(self.hit_columns(length))]

    def passed_keys(self, request: Request, before: int, now: int) -> list[bytes]:
        """Those that a hit needed at one length, and that no likely hit needs now."""
        wanted = [self.hit_columns(point) for point in (now, *request.resume_points)]
        return [self.key(request, x) for x in self.passed_columns(before, now) if not any(x in own for own in wanted)]

    def full_columns(self, table: BlockTable, start: int, end: int) -> range:
        """The columns of a table that the tokens from `start` to `end` completed, and that may become a prefix."""
        return range(max(start // self.span, cdiv(table.start, self.size)), end // self.span)

    @abstractmethod
    def save(self, buffers: Buffers, store: StoredPrefixes, names: list[Record], pages: np.ndarray) -> None:
        """Copies full columns, `pages` [columns, width], to the prefix store."""

    @abstractmethod
    def load(self, buffers: Buffers, stored: StoredPrompt, tokens: range, pages: np.ndarray) -> None:
        """Fills the neighbouring columns that hold `tokens` from the prefix store."""

    # Requests.

    def lengths(self, request: Request, length: int) -> np.ndarray:
        """[width]: each list's entries when the request has `length` tokens."""
        return np.full(self.width, self.entries(length))

    def assign(self, blocks: BlockPool, tables: Mapping[Request, BlockTable]) -> None:
        """Replaces some requests' tables. The new ones' pages are held or published."""
        gained, lost = [], []
        for request, table in tables.items():
            old = self.tables[request].data if request in self.tables else b""
            kept = len(old) if table.data.startswith(old) else 0  # most tables only grow
            gained.append(table.data[kept:])
            lost.append(old[kept:])
        self.tables.update(tables)
        blocks.retain(pages_in(gained))
        if any(lost):
            blocks.release(pages_in(lost))

    def fork(self, blocks: BlockPool, parent: Request, child: Request) -> None:
        self.assign(blocks, {child: self.tables[parent]})

    def forget(self, request: Request) -> None:  # noqa: B027
        """Drops what it keeps for a request apart from its table, which an offloaded request lacks too."""

    def truncate(self, blocks: BlockPool, request: Request, length: int, prompt_length: int) -> Task:
        table = self.tables[request]
        if self.first_needed(length) < table.start:
            remedy = f"Build the cache with max_truncate={request.length - length} or more."
            if request.length - length <= self.max_truncate:
                remedy = (
                    "max_truncate does not reach back past an earlier truncate, an import, a hit's saved state or a "
                    "state that a step left out. Free the request, and add it again."
                )
            raise HalError(
                f"At {length} tokens a window, a chunk or a recurrent layer would lack what it needs. {remedy}"
            )
        kept = {request: table.cut(self.lengths(request, length))}
        return lambda: self.assign(blocks, kept)

    @abstractmethod
    def demand(self, blocks: BlockPool, request: Request, table: BlockTable, at_worst: bool) -> Callable[[int], int]:
        """For a number of tokens, the free pages that the request's next step takes. It may give some back instead.

        With `at_worst`, that holds whichever other requests are in the step, even if they hit its pages meanwhile.
        """

    def behind(self, batch: Batch) -> Sequence[Request]:
        """The batch's requests on which it has put off some work for lack of room. Their step begins with that."""
        return ()

    def catch_up(self, blocks: BlockPool, request: Request) -> Sequence[Task]:
        """Carries out that work, if there is any."""
        return ()

    # The open step. The calls come in this order, and the group keeps what they share until `close`.

    step_tables: list[BlockTable]
    """The batch's tables, with room for the new tokens."""

    def advance(self, batch: Batch) -> bool:
        """Stands in for `needs` and `reserve`, if the last step's work serves again with one more token."""
        return False

    @abstractmethod
    def needs(self, blocks: BlockPool, batch: Batch) -> int:
        """The free pages that the batch's tokens take. Nothing is taken until every group's need is known to fit."""

    @abstractmethod
    def reserve(self, blocks: BlockPool, batch: Batch) -> None:
        """Takes those pages, and makes `step_tables`."""

    def refuses_tree(self, request: Request, tokens: int) -> str | None:
        """Why these next tokens cannot be a tree of drafts, if they cannot."""
        return None

    @abstractmethod
    def commit(
        self, blocks: BlockPool, batch: Batch, ends: np.ndarray, paths: dict[int, list[int]]
    ) -> tuple[list[Task], dict[Request, BlockTable], list[Deferred]]:
        """Works out what brings the requests to `ends` [seqs] tokens: writes, changed tables, and work for afterwards.

        paths: the accepted tokens of each request that has a tree.
        """

    def abandon(self, batch: Batch) -> list[Task]:
        """Undoes what the step has written to its requests' earlier entries."""
        return []

    def close(self) -> None:
        self.step_tables = []

    # Transfers.

    def fork_step(self, blocks: BlockPool, batch: Batch, index: int, child: Request) -> None:
        """Like `fork`, but the child is what one of the batch's requests will be after the open step."""
        self.assign(blocks, {child: self.step_tables[index]})

    def sent_fields(self, request: Request) -> tuple[Field, ...]:
        """Those of `fields` that travel with a request."""
        return self.fields

    def sent_states(self, blocks: BlockPool, request: Request, index: int | None) -> Callable[[], list[State]]:
        """Reads the request's recurrent states: as stored, or with its `index` in the open step as that ends."""
        return list

    def require_can_leave(self, request: Request) -> None:  # noqa: B027
        """Refuses a request that could not go on in another pool."""

    @abstractmethod
    def arrive(self, request: Request, manifests: Sequence[Manifest], matches: Sequence[LayerMatch]) -> int:
        """Checks that the sources hold what a request needs, and returns the first entry that its table will hold."""

    def admit(self, blocks: BlockPool, request: Request, states: Sequence[State]) -> None:  # noqa: B027
        """Finishes a request whose rows have landed, before it becomes visible."""


def not_negative(number: Length) -> Length:
    return number * (number > 0)
