import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32", layout="NHD")
ATTENTION = hal.AttentionSpec(num_heads=2, sinks=True)
CPU = hal.get_backend("cpu")


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def views_of_one_buffer():
    buffer = torch.zeros(2, 4, 4, 2, 64, dtype=torch.uint8)
    return buffer, [CPU.wrap(SPEC, half.view(torch.float32)) for half in buffer]


def model(plan, layers, x, slots, sinks):
    for layer in (*layers, layers[0]):  # the second write to a slot must not overtake the first one's run
        CPU.write(layer, x + 1, x * 2, slots)
        x = x + plan.run(x, layer, sinks=sinks)
    out, lse = plan.run(x, layer, sinks=sinks, out=torch.empty_like(x), return_lse=True)
    return *hal.merge_states(out, lse, out, lse), *CPU.read(layer, slots)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_one_graph_serves_every_step_and_never_holds_the_cache(compiler):
    counter, sinks = CompileCounterWithBackend(compiler), torch.nn.Parameter(torch.ones(2))
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    (buffer, layers), (eager_buffer, eager_layers) = views_of_one_buffer(), views_of_one_buffer()
    for length in range(1, 7):
        meta, x, slots = hal.ForwardMeta([[2, 3]], [length], [1]), torch.randn(1, 2, 8), torch.tensor([7 + length])
        if length % 2:
            with torch.inference_mode(length == 3):
                plan = CPU.plan(SPEC, ATTENTION, meta)
        else:
            plan.update(meta)
        layers = [copy.copy(layer) for layer in layers]
        torch.testing.assert_close(compiled(plan, layers, x, slots, sinks), model(plan, eager_layers, x, slots, sinks))
    torch.testing.assert_close(buffer.view(torch.float32), eager_buffer.view(torch.float32))
    assert counter.frame_count == 1
    inputs = counter.graphs[0].graph.find_nodes(op="placeholder")
    assert max(node.meta["example_value"].numel() for node in inputs) == x.numel()


def test_one_graph_serves_every_step_and_layer_of_a_pool():
    counter, layers = CompileCounterWithBackend("aot_eager"), [(SPEC, hal.AttentionSpec(num_heads=2))] * 12

    def block(step, layer, x):
        return x + step.attend(layer, x, x + 1, x * 2) + step.attend(layer, x, None)

    def decode(block):
        cache, x = hal.KVCache(layers, "1MiB", prefix_caching=False), torch.linspace(-1, 1, 16).view(1, 2, 8)
        cache.add("a", [0])
        for _ in range(6):
            with cache.step({"a": 1}) as step:
                for layer in range(len(layers)):
                    x = block(step, layer, x.tanh())
        return x

    assert torch.equal(decode(torch.compile(block, backend=counter, fullgraph=True)), decode(block))
    assert counter.frame_count == 2  # torch compiles again when it first sees an integer change


def test_the_operators_pass_opcheck():
    layer, plan = CPU.allocate(SPEC, 1), CPU.plan(SPEC, ATTENTION, hal.ForwardMeta([[0]], [1], [1]))
    checked, cache = set(), hal.KVCache([(SPEC, hal.AttentionSpec(num_heads=2))], "1MiB")
    cache.add("a", [0])

    class Checks(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("hal."):
                torch.library.opcheck(target, args, kwargs)
                checked.add(str(target))
            return super().call_function(target, args, kwargs)

    @torch.compile(backend=lambda graph, inputs: Checks(graph).run, fullgraph=True)
    def calls(step, x, scores):
        x = step.attend(0, x, x, x)
        CPU.write(layer, x, x, range(1))
        return plan.run(x, layer, sinks=torch.zeros(2), scores=scores, return_lse=True), CPU.read(layer, range(1))

    with cache.step({"a": [0]}) as step:
        calls(step, torch.randn(1, 2, 8), torch.zeros(1, 2, 1))
    assert checked == {"hal.write", "hal.run", "hal.read", "hal.attend"}


def test_bad_input_is_still_a_hal_error_and_scores_are_still_added():
    layer, plan = (
        CPU.allocate(SPEC, 1),
        CPU.plan(SPEC, hal.AttentionSpec(num_heads=2), hal.ForwardMeta([[0]], [2], [1])),
    )
    run = torch.compile(lambda q, **options: plan.run(q, layer, **options), backend="aot_eager", fullgraph=True)
    scores, out = torch.ones(1, 2, 2), torch.ones(1, 2, 8)
    assert run(torch.zeros(1, 2, 8), scores=scores, out=out) is out
    assert (scores == 1.25).all() and not out.any()
    with pytest.raises(hal.HalError, match="q has shape"):
        run(torch.zeros(3, 2, 8))
    with pytest.raises(hal.HalError, match="out has dtype"):
        run(torch.zeros(1, 2, 8), out=torch.zeros(1, 2, 8).double())


def test_planning_runs_between_graphs():
    def step(x):
        layer = CPU.allocate(SPEC, 1)
        CPU.write(layer, x, x, range(1))
        cached = CPU.plan(SPEC, hal.AttentionSpec(num_heads=2), hal.ForwardMeta([[0]], [1], [1])).run(x, layer)
        plan = CPU.plan_uncached(SPEC, hal.AttentionSpec(num_heads=2), hal.ForwardMeta.contiguous([1], [1]))
        return cached + plan.run(x, x, x)

    x = torch.randn(1, 2, 8)
    torch.testing.assert_close(torch.compile(step, backend="eager")(x), 2 * x)


def test_a_pool_steps_between_graphs():
    cache, x = hal.KVCache([(SPEC, hal.AttentionSpec(num_heads=2))], "1MiB"), torch.randn(1, 2, 8)

    def forward(x):
        cache.add("a", [0])
        with cache.step({"a": [0]}) as step:
            out = step.attend(0, x, x, x * 2)
        cache.free("a")
        return out

    torch.testing.assert_close(torch.compile(forward, backend="eager")(x), 2 * x)


@torch.inference_mode()
def test_a_dynamic_graph_serves_any_number_of_tokens_in_any_layer():
    counter, attention = CompileCounterWithBackend("aot_eager"), hal.AttentionSpec(num_heads=2, mask=True)

    def step(backend, plan, layer, q, latent, rope, slots, mask):
        backend.write(layer, (latent, rope), None, slots)
        return plan.run(q, layer, mask=mask), backend.read(layer, slots)[0]

    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (3, 5, 7):
        backend, spec = hal.get_backend("cpu"), hal.CacheSpec.mla(latent_dim=16, rope_dim=8, dtype="int8")
        plan = backend.plan(spec, dataclasses.replace(attention, scale=1), hal.ForwardMeta([[0]], [tokens], [tokens]))
        rows = torch.randn(tokens, 2, 24), torch.randn(tokens, 16), torch.randn(tokens, 8)
        given = *rows, torch.arange(tokens), torch.randn(tokens, 1, tokens)
        got = compiled(backend, plan, backend.allocate(spec, tokens), *given)
        torch.testing.assert_close(got, step(backend, plan, backend.allocate(spec, 1), *given))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("kind", "fullgraph"), [(list, False), (list, True), (np.array, True), (lambda slots: slots, True)]
)
def test_slots_that_are_no_tensor(kind, fullgraph):
    layer = CPU.allocate(SPEC, 2)

    def round_trip(rows, slots):
        CPU.write(layer, rows, rows, slots)
        return CPU.read(layer, slots)[0]

    compiled = torch.compile(round_trip, backend="eager", fullgraph=fullgraph)
    for tokens in (2, 3, 5):
        rows = torch.randn(tokens, 2, 8)
        assert torch.equal(compiled(rows, kind(range(1, 1 + tokens))), rows)


def test_a_full_graph_names_the_fix_for_lists_of_many_lengths():
    layer = CPU.allocate(SPEC, 1)
    read = torch.compile(lambda slots: CPU.read(layer, slots), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"is a list\. Pass an integer tensor"):
        for length in range(1, 12):
            read([0] * length)
