"""After Ctrl-C anywhere in a call, the pool is as before the call or as after it."""

import contextlib
import itertools
import signal
import threading

import pytest
import torch

import hal
from tests.cache import faults, toy

# Real signals never come at some of the moments that are tried here, such as while a generator is being closed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

LAYERS = [toy.layer(per_head=True, window=5, heads=1), toy.layer(per_head=True)]
POLICY = hal.Eviction(8, when="continual", queries=2, recent=2)
NUMBERS = torch.randn(40, 2, 4, 8, generator=torch.Generator().manual_seed(0))


def forward(cache, batch, accepted=None, **options):
    with cache.step(batch, **options) as step:
        for layer, (spec, attention) in enumerate(LAYERS):
            q, key = NUMBERS[step.positions].unbind(1)
            step.attend(layer, q[:, : attention.num_heads], *[key[:, : spec.num_kv_heads]] * 2)
        if accepted:
            step.commit(accepted)


def scene():
    """A pool with a prefix on the host, an offloaded request, and forks of one that evicts."""
    cache = hal.KVCache(LAYERS, 30 * 288, "cpu", host_memory="8k", max_truncate=3)
    for name, tokens in (("old", range(100, 109)), ("away", range(50, 56)), ("filler", range(200, 228))):
        cache.add(name, tokens)
        forward(cache, {name: len(tokens)})
        cache.offload(name) if name == "away" else cache.free(name)
    cache.add("plain", range(7))
    cache.add("evicts", range(20, 30), eviction=POLICY)
    forward(cache, {"plain": 7, "evicts": 10})
    cache.fork("evicts", "twin")
    return cache


def view(cache):
    """All that a user can see of the requests, and the blocks that they take."""
    seen = {}
    for request in cache.requests:
        seen[request] = [cache.length(request)]
        with contextlib.suppress(hal.HalError):
            rows = cache.export_sequence(request).rows
            seen[request] += [tensor.tolist() for layer in rows for tensor in layer.values()]
    return seen, cache.stats().used_blocks


CALLS = {
    "add": lambda cache: cache.add("new", range(100, 109)),
    "step": lambda cache: forward(cache, {"plain": [7, 8, 9], "evicts": [1, 2], "twin": [3]}),
    "tree": lambda cache: forward(cache, {"plain": [7, 8, 9]}, {"plain": [0, 2]}, parents={"plain": [-1, 0, 0]}),
    "free": lambda cache: cache.free("plain"),
    "fork": lambda cache: cache.fork("plain", "new"),
    "truncate": lambda cache: cache.truncate("plain", 4),
    "compress": lambda cache: cache.compress("evicts", 4),
    "offload": lambda cache: cache.offload("evicts"),
    "restore": lambda cache: cache.restore("away"),
    "background": lambda cache: cache.restore("away", background=True),
    "import": lambda cache: cache.import_sequence("new", cache.export_sequence("plain")),
    "import evicting": lambda cache: cache.import_sequence("new", cache.export_sequence("twin"), eviction=POLICY),
    "reset": lambda cache: cache.reset_prefixes(),
}


@pytest.mark.parametrize("stride", [47, pytest.param(19, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_has_happened_or_has_not(name, stride):
    cache = scene()
    before = view(cache)
    CALLS[name](cache)
    outcomes = before, view(cache)
    for moment in itertools.count(0, stride):
        cache = scene()
        if not (where := faults.interrupt(lambda: CALLS[name](cache), moment)):  # noqa: B023
            break
        assert view(cache) in outcomes, where
        faults.assert_counts_follow_from_the_tables(cache)
        faults.assert_nothing_leaks(cache)
    assert moment > 0


def test_a_with_block_that_an_interrupt_keeps_from_ending_is_abandoned_though_its_step_is_kept():
    kept = []

    def run(cache):
        with cache.step({"a": 6}) as step:
            kept.append(step)

    for moment in itertools.count():
        cache = toy.pool(LAYERS[:1], 4)
        cache.add("a", range(6))
        if not faults.interrupt(lambda: run(cache), moment):  # noqa: B023
            break
        faults.assert_nothing_leaks(cache)


def test_a_step_that_an_interrupt_cuts_short_is_abandoned_though_the_traceback_is_kept(monkeypatch):
    cache = scene()
    monkeypatch.setattr(cache._pool, "on_step", [lambda _: signal.default_int_handler(signal.SIGINT, None)])
    with pytest.raises(KeyboardInterrupt) as kept:
        cache.step({"plain": 3})
    faults.assert_nothing_leaks(cache)
    assert kept.tb is not None


def test_a_step_that_opens_in_a_handler_of_ctrl_c_is_guarded_like_any_other():
    cache = scene()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with cache.step({"plain": 3}), pytest.raises(hal.HalError, match="open step"):
            cache.fork("plain", "new")
    assert cache.length("plain") == 10


def test_a_handler_of_ctrl_c_can_free_the_requests_of_its_own_open_step():
    cache = scene()
    step = cache.step({"plain": 3})
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        faults.assert_nothing_leaks(cache)
    with pytest.raises(hal.HalError, match="abandoned"):
        step.attend(0, NUMBERS[:3, 0, :2], None)


@pytest.mark.parametrize("scorer", [lambda *_: None, lambda *_: 1 / 0])
def test_a_step_whose_scorer_fails_has_not_advanced(scorer):
    cache = scene()
    cache.add("new", range(60, 70), eviction=hal.Eviction(4, scorer=scorer))
    before = view(cache)
    with pytest.raises((hal.HalError, ZeroDivisionError)):
        forward(cache, {"plain": [7], "new": 10})
    assert view(cache) == before
    assert cache.add("other", range(60, 70)) == 0


def test_a_scorer_may_ask_questions_but_change_nothing():
    cache, lengths = scene(), []

    def scorer(layer, scores, positions, slots):
        lengths.append(cache.length("plain"))
        cache.free("plain")

    cache.add("new", range(60, 70), eviction=hal.Eviction(4, scorer=scorer))
    with pytest.raises(hal.HalError, match="inside one of its own calls"):
        forward(cache, {"new": 10})
    assert (lengths, cache.length("plain")) == ([7], 7)


def test_running_out_of_memory_is_a_hal_error_that_changes_nothing(monkeypatch):
    cache = scene()
    before = view(cache)
    with monkeypatch.context() as patch:
        patch.setattr("hal._cache.copies._gather", lambda *_: torch.empty(2**50))
        for name in ("offload", "restore", "step"):
            with pytest.raises(hal.HalError, match="memory"):
                CALLS[name](cache)
    assert view(cache) == before
    faults.assert_nothing_leaks(cache)


def test_threads_that_share_a_cache_wait_or_are_refused():
    layers, failures = [toy.layer(window=6), toy.layer()], []
    cache = toy.pool(layers, 200)

    def serve(name):
        try:
            for turn in range(10):
                tokens = [*range(9), name, turn]
                cache.add(name, tokens)
                while cache.length(name) < len(tokens):
                    try:
                        toy.check_next_token(cache, layers, name, tokens)
                    except hal.HalError as error:
                        assert "still open" in str(error)
                cache.offload(name)
                cache.restore(name, background=True)
                cache.free(name)
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=serve, args=(name,)) for name in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    faults.assert_nothing_leaks(cache)
