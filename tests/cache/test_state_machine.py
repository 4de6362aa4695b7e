"""Drives the pool against a plain model of it: lists of tokens, from which every key follows.

Any call may be interrupted. The model then asks the pool whether the call happened, and holds it to that.
"""

import copy
import dataclasses
import functools

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import hal
from tests.cache import faults, toy

MODELS = {
    "plain": [toy.layer(), toy.mla()],
    "windows": [toy.layer(window=6), toy.layer(), toy.layer(window=1), toy.layer(attention={"chunk": 6})],
    "hybrid": [toy.layer(), toy.layer(window=6)],
    "compressed": [toy.layer(window=6), toy.layer(tokens_per_entry=3), toy.mla(tokens_per_entry=2)],
    "compressed_hybrid": [toy.layer(window=6), toy.layer(tokens_per_entry=2, block=3)],
    "shapes": [toy.layer(window=5, heads=2, block=2), toy.layer(heads=1, block=2), toy.layer(window=5, block=2)],
    "per_head": [toy.layer(per_head=True), toy.layer(per_head=True, window=6, heads=1), toy.layer(per_head=True)],
}
POLICIES = [None] + [hal.Eviction(6, when=when, queries=3, recent=2) for when in ("prompt", "continual", "manual")]
STEMS = [[1] * 20, [1] * 8 + [2] * 12, list(range(20))]
PICK = st.integers(0, 99)
MOMENT = st.none() | st.none() | st.integers(0, 150) | st.integers(0, 2500)

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@dataclasses.dataclass
class Request:
    tokens: list
    prompt: list
    salt: str | None
    policy: hal.Eviction | None
    offloaded: bool = False
    kept: list | None = None


class PoolMachine(RuleBasedStateMachine):
    layers = ()
    states = None

    @initialize(size=st.integers(5, 16), host=st.booleans(), max_truncate=st.sampled_from([0, 3]))
    def build(self, size, host, max_truncate):
        memory = hal.KVCache.memory_for(self.layers, [4], states=self.states) * size
        options = {"host_memory": memory * host, "max_truncate": max_truncate, "states": self.states}
        self.cache = hal.KVCache(self.layers, memory, "cpu", **options)
        for layer in self.cache.layers:
            for tensor in layer.block_tensors().values():
                tensor.fill_(torch.nan)
        self.model, self.next_id, self.scorer_fails = {}, 0, False

    def scorer(self, layer, scores, positions, slots):
        return None if self.scorer_fails else scores

    def enter(self, request):
        if self.next_id in self.cache:
            self.model[self.next_id] = request
        self.next_id += 1

    def pick(self, number, offloaded=False):
        names = [name for name, request in self.model.items() if request.offloaded == offloaded]
        return names[number % len(names)] if names else None

    def state(self):
        resident = [name for name, request in self.model.items() if not request.offloaded]
        tables = [self.cache.block_table(name, i).tolist() for name in resident for i in range(len(self.layers))]
        return self.cache.stats(), tables

    def attempt(self, call, moment, refusals=()):
        """Makes a call that may be interrupted or refused. Returns "done", "interrupted", "full" or "refused"."""
        before = self.state()
        try:
            return "interrupted" if faults.interrupt(call, moment) else "done"
        except hal.OutOfBlocksError:
            assert self.state() == before
            return "full"
        except hal.HalError as error:
            assert any(refusal in str(error) for refusal in refusals), error
            return "refused"

    @precondition(lambda self: len(self.model) < 5)
    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 20),
        salt=st.sampled_from([None, None, "a"]),
        policy=st.sampled_from(POLICIES),
        moment=MOMENT,
    )
    def add(self, stem, length, salt, policy, moment):
        name, prompt = self.next_id, stem[:length]
        policy = dataclasses.replace(policy, scorer=self.scorer) if policy and self.layers[0][0].per_head else None
        self.attempt(lambda: self.cache.add(name, prompt, salt=salt, eviction=policy), moment)
        hit = self.cache.length(name) if name in self.cache else 0
        assert hit < length
        self.enter(Request(prompt[:hit], prompt, salt, policy))
        if length % 3 and name in self.model:
            self.run_step({name: prompt[hit:]}, None, None)

    @rule(
        picks=st.dictionaries(PICK, st.integers(1, 7), min_size=1, max_size=3),
        token=st.integers(1, 2),
        failure=st.sampled_from([None, None, None, "abandon", "scorer"]),
        moment=MOMENT,
    )
    def step(self, picks, token, failure, moment):
        batch = {}
        for number, count in picks.items():
            if (name := self.pick(number)) is not None:
                request = self.model[name]
                batch[name] = (request.prompt[len(request.tokens) :] + [token] * count)[:count]
        if batch:
            self.run_step(batch, failure, moment)

    def run_step(self, batch, failure, moment):
        self.holds_its_own_keys()
        before = self.state()
        rooms = {name: self.cache.room(name) for name in batch}
        needed = sum(self.cache.blocks_needed(name, len(tokens)) for name, tokens in batch.items())
        must_fit = needed <= self.cache.free_blocks
        assert self.state() == before, "a question changed the pool"
        histories = {name: self.model[name].tokens + tokens for name, tokens in batch.items()}
        salts = {name: self.model[name].salt for name in batch}

        def forward():
            with self.cache.step(batch) as step:
                assert len(batch) > 1 or all(len(batch[name]) <= rooms[name] for name in batch)
                if failure == "abandon":
                    toy.attend(self.cache, step, self.layers, histories, dict.fromkeys(batch, "garbage"), only=[0])
                    step.abandon()
                else:
                    self.check_attention(step, histories, salts)

        self.scorer_fails = failure == "scorer"
        outcome = self.attempt(forward, moment, ["The scorer's result", "not the next of its prompt"])
        self.scorer_fails = False
        assert not (must_fit and outcome == "full")
        [advanced] = {self.cache.length(name) == len(tokens) for name, tokens in histories.items()}
        assert outcome == "interrupted" or advanced == (outcome == "done" and failure != "abandon")
        for name in batch if advanced else ():
            self.model[name].tokens = histories[name]

    def check_attention(self, step, histories, salts):
        expected = [p for name, tokens in histories.items() for p in range(len(self.model[name].tokens), len(tokens))]
        assert step.positions.tolist() == expected
        if self.layers[0][0].per_head:
            self.holds_its_own_keys()  # the step may have begun with an eviction that was waiting for room
        for index, out in enumerate(toy.attend(self.cache, step, self.layers, histories, salts)):
            for name, rows in zip(histories, out.split(step.q_lens), strict=True):
                q, key, value = toy.tensors(self.layers[index], index, histories[name], salts[name])
                kept = self.model[name].kept[index]
                kept = torch.nn.functional.pad(kept, (0, len(key) - kept.shape[1]), value=True)
                wanted = toy.dense(self.layers[index], q[-len(rows) :], key, value, kept, len(q))[0]
                torch.testing.assert_close(rows, wanted, atol=1e-4, rtol=1e-4)
        if self.states:
            toy.recur(step, histories, salts)

    @rule(number=PICK, offloaded=st.booleans(), moment=MOMENT)
    def free(self, number, offloaded, moment):
        if (name := self.pick(number, offloaded)) is not None:
            outcome = self.attempt(lambda: self.cache.free(name), moment)
            if outcome == "done" or name not in self.cache:
                del self.model[name]

    @precondition(lambda self: len(self.model) < 6)
    @rule(number=PICK, through_snapshot=st.booleans(), moment=MOMENT)
    def duplicate(self, number, through_snapshot, moment):
        def through_a_snapshot():
            snapshot = self.cache.export_sequence(name)
            policy = request.policy if any(layer.scores for layer in snapshot.layers) else None
            self.cache.import_sequence(self.next_id, snapshot, eviction=policy)

        if (name := self.pick(number)) is not None:
            request = copy.copy(self.model[name])
            call = through_a_snapshot if through_snapshot else lambda: self.cache.fork(name, self.next_id)
            self.attempt(call, moment, ["within its prompt"])
            self.enter(request)

    @rule(number=PICK, count=st.integers(1, 6), moment=MOMENT)
    def truncate(self, number, count, moment):
        if (name := self.pick(number)) is not None and (request := self.model[name]).tokens:
            length = max(0, len(request.tokens) - count)
            outcome = self.attempt(lambda: self.cache.truncate(name, length), moment, ["max_truncate", "reordered"])
            if outcome == "done" or self.cache.length(name) == length:
                request.tokens, request.prompt = request.tokens[:length], []

    @rule(number=PICK, offloaded=st.booleans(), background=st.booleans(), moment=MOMENT)
    def offload_or_restore(self, number, offloaded, background, moment):
        if (name := self.pick(number, offloaded)) is not None:
            restore = functools.partial(self.cache.restore, background=background)
            outcome = self.attempt(lambda: (restore if offloaded else self.cache.offload)(name), moment)
            self.cache.stats()
            self.model[name].offloaded = self.cache._pool.requests[name].offloaded is not None
            assert outcome == "interrupted" or (self.model[name].offloaded != offloaded) == (outcome == "done")

    @precondition(lambda self: self.layers[0][0].per_head)
    @rule(number=PICK, moment=MOMENT)
    def compress(self, number, moment):
        if (name := self.pick(number)) is not None:
            self.attempt(lambda: self.cache.compress(name), moment, ["scores"])

    @invariant()
    def holds_its_own_keys(self):
        assert set(self.cache.requests) == set(self.model)
        for name, request in self.model.items():
            length = len(request.tokens)
            assert self.cache.length(name) == length
            if request.offloaded:
                continue
            earlier, now = request.kept, []
            for index, pair in enumerate(self.layers):
                key = toy.tensors(pair, index, request.tokens, request.salt)[1]
                kept = toy.kept_tokens(self.cache, name, index, key)
                if pair[1].window or pair[1].chunk:
                    assert kept[:, toy.first_needed(pair, length) :].all()
                elif request.policy is None:
                    assert kept.all()
                elif earlier:
                    common = min(length, earlier[index].shape[1])
                    assert not (kept[:, :common] & ~earlier[index][:, :common]).any()
                now.append(kept)
            request.kept = now

    @invariant()
    def counts_every_holder(self):
        faults.assert_counts_follow_from_the_tables(self.cache)
        assert len(self.cache._pool.groups[0].tables) == sum(not request.offloaded for request in self.model.values())

    def teardown(self):
        if hasattr(self, "cache"):
            faults.assert_nothing_leaks(self.cache)


@pytest.mark.parametrize("examples", [10, pytest.param(30, marks=pytest.mark.full)])
@pytest.mark.parametrize("model", MODELS)
def test_no_leak_no_double_owner_no_foreign_read(model, examples):
    machine = type("Machine", (PoolMachine,), {"layers": MODELS[model], "states": toy.STATES * ("hybrid" in model)})
    # Shrinking a failure would take many minutes.
    run_machine(machine, settings=settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate]))
