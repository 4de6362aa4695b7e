"""Large batches whose sequences share long prefixes, at the cost to the oracle of a few sequences.

Each member of a crowd is a copy of one of a few originals. It has its original's lengths, queries and shared blocks,
and blocks of its own that hold the same rows as the original's. So it must give its original's results.
"""

import torch

from hal_conformance import _oracle as oracle
from hal_conformance._arithmetic import between, cdiv
from hal_conformance._batch import Batch
from hal_conformance._cache import Cache
from hal_conformance._draw import Setup
from hal_conformance._expected import Operands
from hal_conformance._formats import bits
from hal_conformance._own_cache import new_cache
from hal_conformance._scene import Scene
from hal_conformance._trial import Trial

ORIGINALS = 5
ODD = ORIGINALS - 1
"""The original that has only one copy, which is late in the batch but not last."""
OWN = -1
"""In `Crowd.sources`, a block that no other member has."""
_PROMPTS = 3
_MOST_OWN_KEYS = 22


class Copies(Scene):
    """A scene whose sequence s is a copy of sequence `kinds[s]` of `originals`. tables: [seqs, lists, blocks]."""

    def __init__(self, originals: Scene, kinds: torch.Tensor, tables: torch.Tensor) -> None:
        self.originals, self._kinds, self._tokens = originals, kinds, originals.batch.select(kinds.tolist())
        few, given = originals.batch, originals.given
        batch = few.under(originals.setup)
        batch.tables, batch.kv_lens, batch.q_lens = tables, few.kv_lens[kinds], few.q_lens[kinds]
        batch.ranges, mask, indices = (
            None if x is None else x[self._tokens] for x in (few.ranges, given.mask, given.indices)
        )
        copied = Operands(given.q[self._tokens], given.sinks, given.slopes, mask, indices)
        super().__init__(originals.trial, originals.setup, batch, originals.cache, copied)

    def redrawn(self) -> "Copies":
        """The same batch, with its key ranges, and new operands."""
        few = self.originals
        return Copies(Scene(few.trial, few.setup, few.batch, few.cache), self._kinds, self.batch.tables)

    def draw_scored(self) -> torch.Tensor:
        return self.originals.draw_scored()[self._tokens]

    def expected(self, scored: torch.Tensor | None = None) -> oracle.Expected:
        if scored is not None:
            scored = scored.new_zeros(self.originals.batch.tokens).index_put((self._tokens,), scored)
        found = vars(self.originals.expected(scored))
        return oracle.Expected(**{x: found[x][self._kinds if "scores" in x else self._tokens] for x in found})


class Crowd:
    """A cache with a few prompts of at least `prefix` tokens, and `count` members that may grow by `growth` tokens.

    Attributes:
        columns: How many blocks a prompt has.
        sources: [originals, lists, blocks]: the prompt that gives each block of a table. The first of `columns`, the
            last, and those after it may also be OWN.
        places: [originals, lists, blocks]: which of that prompt's blocks it is.
        kv_lens: [originals, lists].
        q_lens: [originals].
        kinds: [count]: each member's original.
        members: Those that are in the batch, in its order.
    """

    def __init__(self, trial: Trial, setup: Setup, count: int, prefix: int, growth: int = 0) -> None:
        self.trial, self.setup = trial, setup
        size, lists = setup.spec.block_size, setup.spec.num_kv_heads if setup.spec.per_head else 1
        self.columns = max(6, cdiv(prefix, size))
        width = self.columns + cdiv(_MOST_OWN_KEYS + growth, size)
        self.kinds = trial.shuffled(count) % ODD
        self.kinds[-3] = ODD
        private = [0, *range(self.columns - 1, width)]
        counts = _PROMPTS * lists * width, (ORIGINALS + count) * lists * len(private)
        first = trial.want.get("first_block", 0)
        self.blocks = first + sum(counts)
        shared, own = (first + trial.shuffled(sum(counts))).split(counts)
        self.prompts = shared.view(_PROMPTS, lists, width)
        # The originals come first. Their blocks are in no batch, so a case may spoil any member's.
        self._own = torch.full((ORIGINALS + count, lists, width), -1)
        self._own[..., private] = own.view(-1, lists, len(private))
        self._private = private
        self._own_keys = 4 + trial.randint(_MOST_OWN_KEYS - 3, ORIGINALS, lists)
        self.cache = self.new_layer()
        self.gather(torch.ones(ORIGINALS, dtype=torch.int64))

    def gather(self, q_lens: torch.Tensor) -> None:
        """Puts every member into the batch, with the whole of the first prompt and then a few keys of its own."""
        self.members, self.q_lens = torch.arange(len(self.kinds)), q_lens
        self.kv_lens = self.columns * self.setup.spec.block_size + self._own_keys
        self.sources = torch.zeros(ORIGINALS, *self.prompts.shape[1:], dtype=torch.int64)
        self.sources[..., self.columns :] = OWN
        self.places = torch.arange(self.sources.shape[2]).expand_as(self.sources).clone()

    def new_layer(self) -> Cache:
        cache, own = new_cache(self.trial, self.setup.spec, self.blocks), self._own[..., self._private]
        cache.fill(cache.by_token(self.slots(torch.cat([self.prompts.flatten(), own[:ORIGINALS].flatten()]))))
        copies, originals = (x.flatten().to(self.trial.device) for x in (own[ORIGINALS:], own[self.kinds]))
        for tensor in cache.tensors.values():
            bits(tensor)[copies] = bits(tensor)[originals]
        return cache

    def slots(self, blocks: torch.Tensor) -> torch.Tensor:
        size = self.setup.spec.block_size
        return (blocks[..., None] * size + torch.arange(size)).flatten()

    def scene(self) -> Copies:
        """The batch as it is now, with new operands."""
        trial, kinds = self.trial, self.kinds[self.members]
        few = Batch(trial, self.setup, ())
        few.blocks = self.blocks
        few.resize(self.kv_lens, self.q_lens)
        tables = self.prompts.gather(0, self.sources.clamp(min=0)).gather(2, self.places)
        is_own, size = self.sources == OWN, self.setup.spec.block_size
        if trial.option("unused_ids", "kept", "-1") == "-1":  # which all tables then seem to share
            used = between(few.first // size, cdiv(few.kv_lens, size), tables.shape[2])
            tables, is_own = tables.where(used, -1), is_own & used
        few.tables = self._own[:ORIGINALS].where(is_own, tables)
        tables = self._own[ORIGINALS + self.members].where(is_own[kinds], tables[kinds])
        trial.notes["sequences"] = f"{len(kinds)} copies of those in (kv_len, q_len), in the order {kinds.tolist()}"
        return Copies(Scene(trial, self.setup, few, self.cache), kinds, tables)
