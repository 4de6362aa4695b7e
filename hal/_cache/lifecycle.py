"""Adds, forks, truncates and frees requests."""

from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np

from hal._cache.eviction.ranking import Entries, check_policy
from hal._cache.eviction.scores import longest_hit
from hal._cache.lists import PageLists
from hal._cache.policy import Eviction
from hal._cache.pool import Pool, Task
from hal._cache.sequence import Sequence
from hal._cache.tokens import token_array
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError


def new_sequence(
    pool: Pool, tokens: object, adapter: str | None, salt: str | None, policy: Eviction | None
) -> Sequence:
    """Checks a request's arguments, and makes a sequence that holds no page and is not yet in the pool."""
    for name, text in (("adapter", adapter), ("salt", salt)):
        if text is not None:
            values.instance(name, text, str)
    check_policy(pool, policy)
    ids = token_array(tokens)
    return Sequence(ids, adapter, salt, pool.model, len(ids), policy)


def add(
    pool: Pool, request: Hashable, tokens: object, adapter: str | None, salt: str | None, policy: Eviction | None
) -> int:
    pool.require_new(request)
    sequence = new_sequence(pool, tokens, adapter, salt, policy)
    prompt = sequence.prompt_length
    if policy is not None and not prompt:
        raise HalError("Eviction scores keys by the prompt's last queries. Pass the prompt's tokens to add.")
    lists, hits = PageLists.empty(len(pool.geometry.spans)), Counter[str]()
    if pool.prefix_caching and prompt:
        lists, hits = pool.prefixes.attach(pool.table, sequence, _longest_hit(pool, prompt, policy))
    counted = pool.prompt_tokens + prompt, pool.hit_tokens + hits

    def record() -> None:
        pool.table.assign([sequence], lists)
        pool.sequences[request] = sequence
        pool.prompt_tokens, pool.hit_tokens = counted

    pool.apply(record)
    return sequence.length


def _longest_hit(pool: Pool, prompt: int, policy: Eviction | None) -> int:
    # The last token must run, to give logits. So must those whose recurrent states `truncate` may go back to.
    must_run = max(1, pool.geometry.max_truncate if pool.geometry.states else 0)
    return min(max(0, prompt - must_run), prompt if policy is None else longest_hit(policy, prompt))


def fork(pool: Pool, parent: Hashable, child: Hashable) -> None:
    pool.require_new(child)
    sequence = pool.settled(parent)
    sequence.may_share = True
    twin = sequence.copy()
    pool.apply(lambda: pool.table.assign([twin], pool.table[sequence]), lambda: pool.sequences.update({child: twin}))


def free(pool: Pool, request: Hashable) -> None:
    if holds(pool.arriving, request):
        del pool.arriving[request]
        return  # data may still land in its pages, so the transfer releases them
    sequence = pool.find(request)
    pool.require_idle(request)
    if sequence.loading is not None:
        sequence.loading.reaches(sequence.loading.layers - 1)
    if pool.prefix_caching and not sequence.barred:
        pool.prefixes.on_free(sequence)
    pool.apply(lambda: pool.table.drop(sequence), lambda: pool.sequences.pop(request, None))


def truncate(pool: Pool, request: Hashable, length: int) -> None:
    sequence, geometry, unit = pool.settled(request), pool.geometry, pool.geometry.hash_unit
    length = values.integer("length", length, least=0, most=sequence.length)
    _require_kept(pool, sequence, length)
    if length == sequence.length:
        if sequence.hit:  # the caller gives up the rest of the prompt
            del sequence.tokens[length:]
            sequence.hit = 0
        return
    counts = pool.entries(sequence) - (sequence.length - length)
    lists = pool.table[sequence].clipped(end=cdiv(counts, geometry.spans))
    prompt = (
        min(sequence.prompt_length, length) if sequence.length >= sequence.prompt_length else sequence.prompt_length
    )
    due, has_scores = None, sequence.has_scores and length > 0
    if sequence.policy is not None and sequence.due is not None and has_scores:
        entries = Entries(pool, lists, counts, length)
        due, has_scores = entries.outcome(sequence.policy, prompt, *entries.read())

    def record() -> None:
        sequence.length, sequence.prompt_length, sequence.hit = length, prompt, 0
        sequence.published, sequence.may_share = min(sequence.published, length), True
        sequence.due, sequence.has_scores = due, has_scores
        del sequence.tokens[length:], sequence.digests[length // unit + 1 :]
        pool.table.assign([sequence], lists)

    pool.apply(record)


def _require_kept(pool: Pool, sequence: Sequence, length: int) -> None:
    if length < sequence.evicted_at:
        raise HalError(
            f"Eviction reordered the first {sequence.evicted_at} tokens, so they cannot be cut to {length}. "
            "Use Eviction(when='manual'), and compress after truncating."
        )
    first = pool.first_entries(sequence, pool.table[sequence])
    if any(np.any(kind.retention.first_needed(length) < first[kind.lanes]) for kind in pool.geometry.kinds):
        remedy = f"Build the cache with max_truncate={sequence.length - length} or more."
        if sequence.length - length <= pool.geometry.max_truncate:
            remedy = (
                "max_truncate does not reach back past an earlier truncate, an import, a hit's saved state or a state "
                "that a step left out. Free the request, and add it again."
            )
        raise HalError(f"At {length} tokens a window, a chunk or a recurrent layer would lack what it needs. {remedy}")


def reset_prefixes(pool: Pool, *afterwards: Task) -> None:
    def bar_all() -> None:
        for sequence in (*pool.sequences.values(), *pool.arriving.values()):
            sequence.barred = True

    pool.apply(bar_all, pool.prefixes.clear, *afterwards)


def holds(requests: Mapping[Hashable, object], request: Hashable) -> bool:
    try:
        return request in requests
    except TypeError:  # it cannot be hashed
        return False
