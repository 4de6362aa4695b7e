"""Only rows that were written become a prefix, and no request reads what another left in its pages."""

import pytest
import torch

import hal
from tests.cache import toy

SECRET = 7.0
INDEX = hal.Field("index", torch.float32, (3,), per="token")
MODELS = {
    "plain": [toy.layer()] * 2,
    "window": [toy.layer(), toy.layer(window=6)],
    "per_head": [toy.layer(per_head=True)] * 2,
    "int8": [toy.layer(dtype="int8")] * 2,
    "rotated": [toy.layer(dtype="int8", value_dtype="int4", rotate=True)] * 2,
}
CAPACITY = hal.Capacity(seqs=2, tokens=32, kv_len=32)


def rows(number, tokens):
    return [torch.full((tokens, heads, 8), number) for heads in (4, 2, 2)]


def used_pool(layers, **options):
    """A pool in whose every page another tenant has left `SECRET`."""
    fields = {"token_fields": options["token_fields"]} if "token_fields" in options else {}
    cache = hal.KVCache(layers, hal.KVCache.memory_for(layers, [24], **fields), "cpu", **options)
    cache.add("other", range(24), salt="other")
    with cache.step({"other": 24}) as step:
        for layer in range(2):
            step.attend(layer, *rows(SECRET, 24))
        if fields:
            step.write_field(0, "index", torch.full((24, 3), SECRET))
    cache.free("other")
    return cache


def held(cache, request, layer):
    """The distinct numbers among the request's values."""
    slots = cache.slots(request, layer)
    values = cache.backend.read(cache.layers[layer], slots, dtype=torch.float32)[1]
    return {*values[slots >= 0].round().flatten().tolist()}


def by_attend(cache, step, layer):
    step.attend(layer, *rows(1.0, len(step.positions)))


def by_set_kv_buffer(cache, step, layer):
    cache.set_kv_buffer(layer, step.slots[layer], *rows(1.0, len(step.positions))[1:])


def by_backend(cache, step, layer):
    cache.backend.write(cache.layers[layer], *rows(1.0, len(step.positions))[1:], step.slots[layer])


WAYS = by_attend, by_set_kv_buffer, by_backend


@pytest.mark.parametrize("capacity", [None, CAPACITY])
@pytest.mark.parametrize("written", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize("write", WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_a_layer_that_is_left_out_reads_as_zeros_and_is_no_prefix(model, write, written, capacity):
    cache = used_pool(MODELS[model], capacity=capacity)
    cache.add("a", range(9))
    with cache.step({"a": 9}) as step:
        for layer in written:
            write(cache, step, layer)
    assert [held(cache, "a", layer) for layer in range(2)] == [{float(layer in written)} for layer in range(2)]
    assert (cache.export_sequence("a").manifest.token_ids is None) == (len(written) < 2)
    assert cache.add("b", range(9)) == (8 if len(written) == 2 else 0)


@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
def test_ways_of_writing_mix_within_a_step_and_within_a_block(first, second):
    cache = used_pool(MODELS["plain"])
    cache.add("a", range(9))
    for tokens, ways in ((3, (first, first)), (3, (first, second)), (3, (second, second))):
        with cache.step({"a": tokens}) as step:
            for layer, write in enumerate(ways):
                write(cache, step, layer)
    assert (held(cache, "a", 0), held(cache, "a", 1), cache.add("b", range(9))) == ({1.0}, {1.0}, 8)


@pytest.mark.parametrize("drop", ["nothing", "abandon", "truncate"])
def test_a_token_that_is_left_out_later_in_a_block_keeps_the_block_from_being_offered(drop):
    cache = used_pool(MODELS["plain"])
    cache.add("a", range(9))
    toy.fill(cache, {"a": 2})
    if drop != "nothing":
        with cache.step({"a": 1}) as step:
            for layer in range(2):
                step.attend(layer, *rows(3.0, 1))
            step.abandon() if drop == "abandon" else step.commit()
        cache.truncate("a", 2)
    with cache.step({"a": [2]}) as step:
        by_backend(cache, step, 0)
    toy.fill(cache, {"a": range(3, 9)})
    assert (held(cache, "a", 1), cache.add("b", range(9))) == ({0.0, 1.0}, 0)


def test_only_the_request_whose_rows_are_missing_stops_offering():
    cache = used_pool(MODELS["plain"][:2])
    for name, start in (("a", 0), ("b", 50)):
        cache.add(name, range(start, start + 5))
    with cache.step({"a": 5, "b": 5}) as step:
        by_attend(cache, step, 0)
        cache.set_kv_buffer(1, step.slots[1][:5], *rows(1.0, 5)[1:])
    assert (held(cache, "b", 1), cache.add("c", range(5)), cache.add("d", range(50, 55))) == ({0.0}, 4, 0)


def test_a_graph_that_writes_through_the_fixed_buffers_makes_a_prefix():
    cache = used_pool(MODELS["plain"], capacity=CAPACITY)
    cache.add("a", range(9))
    with cache.step({"a": 9}) as step:
        slots = step.slots
        step.abandon()
    with cache.step({"a": 9}):
        for layer in range(2):
            cache.backend.write(cache.layers[layer], *rows(1.0, 9)[1:], slots[layer])
    assert (held(cache, "a", 1), cache.add("b", range(9))) == ({1.0}, 8)


@pytest.mark.parametrize(
    "attend", [lambda c, s, q: s.attend(0, q, None), lambda c, s, q: s.plans[0].run(q, c.layers[0])]
)
def test_attention_over_unwritten_slots_sees_zeros(attend):
    cache = used_pool(MODELS["plain"])
    cache.add("a", range(9))
    assert not attend(cache, cache.step({"a": 9}), rows(1.0, 9)[0]).any()


@pytest.mark.parametrize("write", WAYS)
@pytest.mark.parametrize("read_first", [False, True])
def test_a_token_field_that_is_left_out_reads_as_zeros_and_is_no_prefix(write, read_first):
    cache = used_pool(MODELS["plain"], token_fields={0: [INDEX]})
    cache.add("a", range(9))
    with cache.step({"a": 9}) as step:
        assert not (read_first and step.read_field(0, "index", "a").any())
        for layer in range(2):
            write(cache, step, layer)
    assert not cache.export_sequence("a").rows[0]["index"].any()
    assert (held(cache, "a", 0), cache.add("b", range(9))) == ({1.0}, 0)


def test_an_error_that_the_device_reports_late_abandons_a_step_that_was_written_by_hand(monkeypatch):
    def report():
        raise hal.HalError("A slot was out of range.")

    cache = used_pool(MODELS["plain"])
    monkeypatch.setattr(cache.backend, "check_errors", report)
    cache.add("a", range(9))
    with pytest.raises(hal.HalError, match="out of range"):
        toy.fill(cache, {"a": 9})
    assert cache.length("a") == 0


@pytest.mark.parametrize("written", [1, 2])
def test_one_compiled_graph_may_write_by_hand_in_every_step(written):
    torch.compiler.reset()
    cache, graphs = used_pool(MODELS["plain"]), []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def forward(step, q, key, value):
        for layer in range(written):
            cache.set_kv_buffer(layer, step.slots[layer], key, value)
        return step.plans[1].run(q, cache.layers[1])

    cache.add("a", range(9))
    for _ in range(3):
        with cache.step({"a": 3}) as step:
            torch.testing.assert_close(forward(step, *rows(1.0, 3)), rows(written - 1.0, 3)[0])
    assert (len(graphs), cache.add("b", range(9))) == (1, 8 if written == 2 else 0)
