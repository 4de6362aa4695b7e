"""Drives the pool against a plain model of it: lists of tokens, from which every key follows."""

import contextlib
import copy
import dataclasses
from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import hal
from tests.pool import toy

MODELS = {
    "plain": [toy.layer(), toy.mla()],
    "windows": [toy.layer(window=6), toy.layer(), toy.layer(window=1)],
    "shapes": [toy.layer(window=5, heads=2, block=2), toy.layer(heads=1, block=2), toy.layer(window=5, block=2)],
    "per_head": [toy.layer(per_head=True), toy.layer(per_head=True, window=6, heads=1), toy.layer(per_head=True)],
}
POLICIES = [None] + [hal.Eviction(6, when=when, queries=3, recent=2) for when in ("prompt", "continual", "manual")]
STEMS = [[1] * 20, [1] * 8 + [2] * 12, list(range(20))]
PICK = st.integers(0, 99)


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

    @initialize(size=st.integers(5, 16), host=st.booleans(), max_truncate=st.sampled_from([0, 3]))
    def build(self, size, host, max_truncate):
        memory = hal.KVCache.memory_for(self.layers, [4]) * size
        options = {"host_memory": memory * host, "max_truncate": max_truncate}
        self.cache = hal.KVCache(self.layers, memory, "cpu", **options)
        for layer in self.cache.layers:
            for tensor in layer.block_tensors().values():
                tensor.fill_(torch.nan)
        self.model, self.next_id = {}, 0

    def enter(self, request):
        self.model[self.next_id] = request
        self.next_id += 1

    def pick(self, number, offloaded=False):
        names = [name for name, request in self.model.items() if request.offloaded == offloaded]
        return names[number % len(names)] if names else None

    def state(self):
        resident = [name for name, request in self.model.items() if not request.offloaded]
        tables = [self.cache.block_table(name, i).tolist() for name in resident for i in range(len(self.layers))]
        return self.cache.stats(), tables

    @contextlib.contextmanager
    def unless_full(self):
        before, due = self.state(), any(sequence.due for sequence in self.cache._pool.sequences.values())
        try:
            yield
        except hal.OutOfBlocksError:
            assert due or self.state() == before

    @precondition(lambda self: len(self.model) < 5)
    @rule(stem=st.sampled_from(STEMS), length=st.integers(1, 20), salt=st.sampled_from([None, None, "a"]), policy=PICK)
    def add(self, stem, length, salt, policy):
        policy = POLICIES[policy % 4] if self.layers[0][0].per_head else None
        hit = self.cache.add(self.next_id, stem[:length], salt=salt, eviction=policy)
        assert hit < length
        self.enter(Request(stem[:hit], stem[:length], salt, policy))
        if length % 3:
            self.run_step({self.next_id - 1: stem[hit:length]}, False)

    @rule(picks=st.dictionaries(PICK, st.integers(1, 7), min_size=1, max_size=3), token=st.integers(1, 2), fail=PICK)
    def step(self, picks, token, fail):
        batch = {}
        for number, count in picks.items():
            if (name := self.pick(number)) is not None:
                request = self.model[name]
                batch[name] = (request.prompt[len(request.tokens) :] + [token] * count)[:count]
        if batch:
            self.run_step(batch, fail % 5 == 4)

    def run_step(self, batch, fail):
        rooms = {name: self.cache.room(name) for name in batch}
        self.holds_its_own_keys()
        needed = sum(self.cache.blocks_needed(name, len(tokens)) for name, tokens in batch.items())
        must_fit = needed <= self.cache.free_blocks and all(rooms.values())
        with self.unless_full():
            step = self.cache.step(batch)
            assert len(batch) > 1 or all(len(batch[name]) <= rooms[name] for name in batch)
            must_fit = False
            histories = {name: self.model[name].tokens + tokens for name, tokens in batch.items()}
            salts = {name: self.model[name].salt for name in batch}
            if fail:
                toy.attend(self.cache, step, self.layers, histories, dict.fromkeys(batch, "garbage"), only=[0])
                step.abandon()
                return
            expected = [p for name in batch for p in range(len(self.model[name].tokens), len(histories[name]))]
            assert step.positions.tolist() == expected
            for index, out in enumerate(toy.attend(self.cache, step, self.layers, histories, salts)):
                for name, rows in zip(batch, out.split(step.q_lens), strict=True):
                    q, key, value = toy.tensors(self.layers[index], index, histories[name], salts[name])
                    kept = None
                    if self.layers[index][1].window is None:
                        kept = torch.nn.functional.pad(self.model[name].kept[index], (0, len(rows)), value=True)
                    wanted = toy.dense(self.layers[index], q[-len(rows) :], key, value, kept)[0]
                    torch.testing.assert_close(rows, wanted, atol=1e-4, rtol=1e-4)
            step.commit()
            for name in batch:
                self.model[name].tokens = histories[name]
        assert not must_fit

    @rule(number=PICK, offloaded=st.booleans())
    def free(self, number, offloaded):
        if (name := self.pick(number, offloaded)) is not None:
            self.cache.free(name)
            del self.model[name]

    @precondition(lambda self: len(self.model) < 6)
    @rule(number=PICK, through_snapshot=st.booleans())
    def duplicate(self, number, through_snapshot):
        if (name := self.pick(number)) is not None:
            request = copy.deepcopy(self.model[name])
            with self.unless_full():
                if through_snapshot:
                    snapshot = self.cache.export_sequence(name)
                    policy = request.policy if snapshot.layers[0].scores else None
                    self.cache.import_sequence(self.next_id, snapshot, eviction=policy)
                else:
                    self.cache.fork(name, self.next_id)
                self.enter(request)

    @rule(number=PICK, count=st.integers(0, 6))
    def truncate(self, number, count):
        if (name := self.pick(number)) is not None:
            request = self.model[name]
            length = max(0, len(request.tokens) - count)
            try:
                self.cache.truncate(name, length)
            except hal.HalError as error:
                assert "max_truncate" in str(error) or (request.policy and "reordered" in str(error))
            else:
                request.tokens, request.prompt = request.tokens[:length], []

    @rule(number=PICK)
    def offload(self, number):
        if (name := self.pick(number)) is not None:
            self.cache.offload(name)
            self.model[name].offloaded = True

    @rule(number=PICK, background=st.booleans())
    def restore(self, number, background):
        if (name := self.pick(number, offloaded=True)) is not None:
            with self.unless_full():
                self.cache.restore(name, background=background).wait()
                self.model[name].offloaded = False

    @precondition(lambda self: self.layers[0][0].per_head)
    @rule(number=PICK)
    def compress(self, number):
        if (name := self.pick(number)) is not None:
            with self.unless_full():
                try:
                    self.cache.compress(name)
                except hal.OutOfBlocksError:
                    raise
                except hal.HalError as error:
                    assert "scores" in str(error)

    @invariant()
    def holds_its_own_keys(self):
        for name, request in self.model.items():
            length = len(request.tokens)
            assert self.cache.length(name) == length
            if request.offloaded:
                continue
            earlier, request.kept = request.kept, []
            for index, pair in enumerate(self.layers):
                key = toy.tensors(pair, index, request.tokens, request.salt)[1]
                kept, window = toy.kept_tokens(self.cache, name, index, key), pair[1].window
                if window is not None:
                    assert kept[:, max(0, length + 1 - window) :].all()
                elif request.policy is None:
                    assert kept.all()
                elif earlier:
                    common = min(length, earlier[index].shape[1])
                    assert not (kept[:, :common] & ~earlier[index][:, :common]).any()
                request.kept.append(kept)

    @invariant()
    def counts_every_owner(self):
        pool = self.cache._pool
        owners = Counter()
        for sequence in pool.sequences.values():
            if sequence.offloaded is None:
                pages = sequence.pages().tolist()
                assert sequence.table.shape[1] == (-(-sequence.entries() // pool.geometry.spans)).max()
                assert len(set(pages)) == len(pages)
                owners.update(pages)
        assert pool.allocator.refs.tolist() == [owners[page] for page in range(pool.allocator.num_pages)]
        assert self.cache.stats().used_blocks == len(owners)

    def teardown(self):
        if hasattr(self, "cache"):
            for name in self.model:
                self.cache.free(name)
            total = self.cache.stats().num_blocks
            assert self.cache.free_blocks == total
            assert sorted(self.cache._pool.allocator.take(total)) == list(range(total))


@pytest.mark.parametrize("examples", [12, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize("model", MODELS)
def test_no_leak_no_double_owner_no_foreign_read(model, examples):
    machine = type("Machine", (PoolMachine,), {"layers": MODELS[model]})
    run_machine(machine, settings=settings(max_examples=examples, stateful_step_count=40))
