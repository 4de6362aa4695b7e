"""Backends whose bytes are their own, or that read whole blocks: the example plugin, and faults planted in it."""

import dataclasses

import pytest
import torch

import hal
from examples.x_packed_plugin.hal_x_packed import PagedAttention, XPackedBackend
from hal_backends.reference import ReferenceBackend
from hal_conformance._clauses import Clause
from tests.conformance.broken import EVERYTHING
from tests.conformance.running import failures, first_failure, results


class Mirrored(ReferenceBackend):
    """Every format and feature, with each block's slots in reverse."""

    capabilities = dataclasses.replace(EVERYTHING, own_layout=True, value_dtype=True, rotate=True)

    @staticmethod
    def documented(layer):
        return dataclasses.replace(layer, own_layout=None)

    @staticmethod
    def mirror(layer, slots):
        size = layer.spec.block_size
        return slots.where(slots < 0, slots // size * size + size - 1 - slots % size)

    def store(self, layer, key, value, slots):
        super().store(self.documented(layer), key, value, self.mirror(layer, slots))

    def load(self, layer, slots, key, value):
        super().load(self.documented(layer), self.mirror(layer, slots), key, value)

    class plan_class(ReferenceBackend.plan_class):
        def attend(self, call):
            super().attend(self.flipped(call))

        def select_keys(self, call):
            super().select_keys(self.flipped(call))

        def flipped(self, call):
            axis = 2 if call.layer.spec.layout == "HND" and not self.spec.per_head else 1
            flipped = {
                name: x.view(torch.uint8).flip(axis).view(x.dtype) if x.element_size() == 1 else x.flip(axis)
                for name, x in call.layer.block_tensors().items()
            }
            call.layer = dataclasses.replace(call.layer, own_layout=None, **flipped)
            return call


def moved_slots(store=None, load=None):
    """The example, with the slots changed on their way to `store`, `load` or both."""

    class Faulty(XPackedBackend):
        def store(self, layer, key, value, slots):
            super().store(layer, key, value, slots.where(slots < 0, store(slots, layer)) if store else slots)

        def load(self, layer, slots, key, value):
            super().load(layer, slots.where(slots < 0, load(slots, layer)) if load else slots, key, value)

    return Faulty()


def overlap(slots, layer):
    return slots - (slots % layer.spec.block_size == 5).long()


def overlap_in_large_blocks(slots, layer):
    return slots - (slots % layer.spec.block_size == 31).long()


def swap(slots, layer):
    return slots ^ 1


def next_block(slots, layer):
    return (slots + layer.spec.block_size) % (layer.num_blocks * layer.spec.block_size)


@pytest.mark.parametrize("backend", [XPackedBackend, Mirrored])
def test_a_sample_of_the_cases_passes(backend):
    found = list(results(backend(), every=3, tiers=("shapes", "small")))
    assert not failures(found) and sum(result.status == "passed" for result in found) > 40


@pytest.mark.full
def test_a_wider_sample_passes_in_every_format():
    assert not failures(results(Mirrored(), every=5))


@pytest.mark.parametrize(
    ("faults", "clause"),
    [
        ({"store": overlap, "load": overlap}, Clause.WRITE_ONLY),
        ({"store": overlap_in_large_blocks, "load": overlap_in_large_blocks}, Clause.WRITE_ONLY),
        ({"store": swap}, Clause.WRITE),
        ({"load": swap}, Clause.READ),
        ({"store": next_block, "load": next_block}, Clause.OWN_LAYOUT),
        ({"store": swap, "load": swap}, Clause.ATTENTION),
    ],
)
def test_a_fault_is_put_down_to_the_call_that_has_it(faults, clause):
    failure = first_failure(moved_slots(**faults))
    assert failure.clause == clause.value, failure.explain()


@pytest.mark.parametrize("cases", ["write/*16", "read/*16", "attend/bfloat16-HND-*"])
def test_overlapping_slots_are_named_whatever_case_meets_them(cases):
    failed = failures(results(moved_slots(overlap, overlap), cases))
    assert failed and all(Clause.WRITE_ONLY.value in explanation for explanation in failed)


def test_reading_whole_blocks_fails_unless_it_is_declared():
    class Undeclared(XPackedBackend):
        capabilities = dataclasses.replace(XPackedBackend.capabilities, reads_whole_blocks=False)

    assert first_failure(Undeclared()).clause == Clause.UNUSED.value


def test_unused_slots_must_still_have_no_weight():
    class Leaking(PagedAttention):
        def run(self, plan, state, call):
            super().run(plan, state, call)
            for table, _, tokens in state:
                call.out[tokens] += 1e-4 * call.layer.value[table[-1:], 0, 0, -1].sum()

    class Faulty(XPackedBackend):
        kernels = (Leaking(),)

    assert first_failure(Faulty(), "probe/stale-*").clause == Clause.UNUSED.value


def test_a_request_goes_from_the_example_to_cpu_and_back():
    layers = [(hal.CacheSpec(num_kv_heads=2, head_dim=16, dtype="float32"), hal.AttentionSpec(num_heads=4))]
    q, key, value = torch.randn(23, 8, 16).split([4, 2, 2], 1)

    def attend(cache, tokens):
        with cache.step({"a": list(tokens)}) as step:
            return step.attend(0, *(x[tokens.start : tokens.stop] for x in (q, key, value)))

    first, second, third, alone = (
        hal.KVCache(layers, "64KiB", x) for x in (XPackedBackend(), "cpu", XPackedBackend(), "cpu")
    )
    first.add("a", range(21))
    alone.add("a", range(21))
    outputs = [attend(first, range(21))]
    for source, target, token in ((first, second, 21), (second, third, 22)):
        target.import_sequence("a", source.export_sequence("a"))
        outputs.append(attend(target, range(token, token + 1)))
    torch.testing.assert_close(torch.cat(outputs), attend(alone, range(23)))


@pytest.mark.full
def test_the_example_generates_smollm2s_tokens():
    import transformers

    import hal.hf

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=14, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
    assert hal.hf.generate(model, prompt.input_ids.tolist(), 14, backend=XPackedBackend()) == [expected]


def test_a_per_head_cache_takes_slots_that_lie_head_by_head():
    [result] = results(Mirrored(), "plan/generates-per_head")
    assert result.status == "passed"
