"""Raises an exception at a chosen moment within the library's own code."""

import contextlib
import itertools
import sys
from pathlib import Path

import hal
from hal._cache.tables import pages_of

_SOURCES = str(Path(hal.__file__).parent / "_cache")


def interrupt(call, moment, error=KeyboardInterrupt):
    """Makes the call, with `error` raised at its nth line, call or return in the pool. Says whether that came."""
    count, fired = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_SOURCES):
            return None
        if event != "exception" and next(count) == moment:
            fired.append(f"{event} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
            raise error
        return trace

    earlier = sys.gettrace()
    with contextlib.suppress(error):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(earlier)
    return fired[0] if fired else None


def assert_counts_follow_from_the_tables(cache):
    used, pool = cache.stats().used_blocks, cache._pool
    held = [page for group in pool.groups for page in pages_of(group.tables.values()).tolist()]
    assert pool.blocks.holders.tolist() == [held.count(page) for page in range(pool.blocks.num_pages)]
    assert used == len(set(held))


def assert_nothing_leaks(cache):
    for request in cache.requests:
        cache.free(request)
    total = cache.stats().num_blocks
    assert cache.free_blocks == total
    assert sorted(cache._pool.blocks.take(total)) == list(range(total))
