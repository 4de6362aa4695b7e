"""Each kernel is compared with plain torch before it is trusted. The faults are planted in the emulated kernels."""

import copy
import dataclasses
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import hal
import hal_conformance
from hal_backends._gpu.formats import Fit, Numbers
from hal_backends._gpu.plan import GpuPlan
from hal_backends._gpu.tiled import TiledRun, TritonKernel
from hal_backends._proof import samples
from hal_backends.cuda import _launches
from hal_backends.xpu import _backend as xpu
from hal_backends.xpu._ipex import Ipex
from tests.backends.gpu.support import Problem, fresh_emulator
from tests.backends.gpu.test_replay import Graph

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SPEC = hal.CacheSpec(num_kv_heads=1, head_dim=16, dtype="bfloat16")
ATTENTION = hal.AttentionSpec(num_heads=4)
META = hal.ForwardMeta([[0]], [5], [1])
HUGE = 2**31 - 1


def proving(name):
    return fresh_emulator(name, proves=True)


def watch(backend, change=lambda name, args: args):
    """Lists the names of the Triton kernels that are launched, whose arguments `change` may replace."""
    launch, names = backend.runtime.launch, []

    def watched(kernel, grid, args, options):
        names.append(kernel.__name__)
        changed = change(kernel.__name__, dict(zip(kernel.arg_names, args, strict=True)))
        if changed is not None:
            launch(kernel, grid, tuple(changed.values()), options)

    backend.runtime.launch = watched
    return names


def keys_with(**changes):
    """A change of a kernel's arguments, which misdescribes the keys' format."""
    return lambda args: {"F": dataclasses.replace(args["F"], keys=dataclasses.replace(args["F"].keys, **changes))}


def run_with(**changes):
    return lambda args: keys_with(runs=(dataclasses.replace(args["F"].keys.runs[0], **changes),))(args)


def warned_once(caught, *words):
    [warning] = caught
    assert all(word in str(warning.message) for word in words), warning.message


def test_a_wrong_decode_gives_way_to_triton_with_one_warning(monkeypatch):
    decode = _launches.decode

    def mistaken(run):
        with mock.patch.object(run.plan, "scale", run.plan.scale * 1.1):
            return decode(run)

    monkeypatch.setattr(_launches, "decode", mistaken)
    with pytest.warns(RuntimeWarning) as caught:
        case = Problem(proving("cuda"), SPEC, ATTENTION, [(40, 1)])
        case.check()
        plan = case.backend.plan(SPEC, ATTENTION, case.meta)
    warned_once(caught, "cuda-cpp", "decode")
    assert plan.kernel == "triton"
    assert "differs from plain torch" in plan.passed_over["cuda-cpp"]


@pytest.mark.parametrize("fault", ["swapped", "raises"])
def test_a_wrong_write_gives_way_to_triton(monkeypatch, fault):
    write = _launches.write
    wrong = {"swapped": lambda layer, key, value, *rest: write(layer, value, key, *rest), "raises": lambda *_: 1 / 0}
    monkeypatch.setattr(_launches, "write", wrong[fault])
    with pytest.warns(RuntimeWarning) as caught:
        case = Problem(proving("cuda"), SPEC, ATTENTION, [(40, 1)])
        case.check()
    warned_once(caught, "cuda-cpp", "write")
    assert "write" in case.backend.plan(SPEC, ATTENTION, META).passed_over["cuda-cpp"]


@pytest.mark.parametrize(
    ("cache", "change"),
    [
        ({}, lambda args: {"slots": args["slots"].clamp(min=0)}),
        ({"dtype": "int8"}, keys_with(largest=100.0)),
        ({"dtype": "int4"}, lambda args: {"value_scales": args["key_scales"]}),
        ({"dtype": "int8", "scales": "layer"}, run_with(numbers=Numbers("int8", 8, 200.0, True))),  # no saturation
        ({"dtype": "float8_e4m3fnuz"}, run_with(numbers=Numbers.of(hal.Format.named("float8_e4m3fn")))),
        ({"dtype": "int8", "value_dtype": "float16"}, lambda args: {"value": args["key"]}),
        ({"rotate": True}, keys_with(turned=((0, 8), (8, 16)))),
        ({"dtype": "int4", "rotate": True}, keys_with(fitted=False)),
        ({"dtype": "nvfp4", "rotate": True}, run_with(fits=(Fit(6.0, 2.0**-9, math.inf, 0),))),
        ({"dtype": "mxfp4", "head_dim": 64}, run_with(fits=(Fit(6.0, 2.0**-127, 2.0**125, 1),))),
        ({"dtype": "int8", "scales": "head"}, lambda args: {"key_scales": (args["key_scales"][0], 0, 0, 0)}),
    ],
)
def test_with_no_right_write_a_layer_is_refused(cache, change):
    backend, spec = proving("rocm"), dataclasses.replace(SPEC, num_kv_heads=2, **cache)
    watch(backend, lambda name, args: args | change(args))
    with pytest.warns(RuntimeWarning) as caught:
        for _ in range(2):
            with pytest.raises(hal.UnsupportedError, match="triton: Its write differs"):
                backend.allocate(spec, 1)
    warned_once(caught, "triton")
    layer, rows = hal.get_backend("reference").allocate(spec, 1), torch.ones(1, 2, spec.head_dim).bfloat16()
    with pytest.raises(hal.UnsupportedError, match="Its write differs"):
        backend.write(layer, rows, rows, [0])
    assert not layer.key.any()


def test_a_wrong_read_is_refused():
    backend = proving("rocm")
    watch(backend, lambda name, args: args | {"value_cache": args["key_cache"]} if name == "read" else args)
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="Its read differs"):
        backend.read(backend.allocate(SPEC, 1), [0])


@pytest.mark.parametrize("methods", [("store", "plan"), ("write", "load")], ids="+".join)
@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_a_spy_on_an_instance_is_not_held_against_a_kernel(name, methods):
    backend = proving(name)
    with mock.patch.multiple(backend, **{method: mock.Mock(wraps=getattr(backend, method)) for method in methods}):
        case = Problem(backend, SPEC, ATTENTION, [(9, 1)])
        case.check()
        assert torch.equal(backend.read(case.layer, case.slots)[0], case.key)


def test_a_wrong_store_on_an_instance_is_refused():
    backend = proving("rocm")
    store = backend.store
    backend.store = lambda layer, key, value, slots: store(layer, value, key, slots)
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(hal.UnsupportedError, match="triton: Its write differs"):
        backend.allocate(SPEC, 1)
    warned_once(caught, "write")


def test_a_subclass_with_its_own_store_and_load_is_proved_for_each_kind_of_call():
    reference = hal.get_backend("reference")

    class Own(type(hal.get_backend("rocm", require_device=False))):
        def store(self, layer, key, value, slots):
            reference.store(layer, key * (1 + (key.dtype == torch.float16)), value, slots)

        def load(self, layer, slots, key, value):
            reference.load(layer, slots.roll(int(slots.dtype == torch.int32)), key, value)

    backend, rows = Own.emulator(), torch.ones(1, 1, 16)
    layer = backend.allocate(dataclasses.replace(SPEC, dtype="int8"), 1)
    backend.write(layer, rows, rows, [0])
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="Its write differs"):
        backend.write(layer, rows.half(), rows.half(), [0])
    with pytest.raises(hal.UnsupportedError, match="Its read differs"):
        backend.read(layer, torch.tensor([0], dtype=torch.int32))
    torch.testing.assert_close(backend.read(layer, torch.tensor([0]))[0], rows)


@pytest.mark.parametrize(
    ("cache", "kernel", "change"),
    [
        ({"rotate": True}, "turn", lambda args: {"BACK": False}),
        ({"dtype": "mxfp4", "head_dim": 64}, "attend", run_with(group=64)),
        ({"dtype": "fp8_ds_mla", "head_dim": 576, "latent_dim": 512}, "attend", run_with(group=256)),
    ],
)
def test_an_output_left_rotated_or_a_neighbours_scale_shows(cache, kernel, change):
    backend = proving("rocm")
    watch(backend, lambda name, args: args | change(args) if name == kernel else args)
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="output in decode differs"):
        backend.plan(dataclasses.replace(SPEC, **cache), dataclasses.replace(ATTENTION, scale=0.1), META)


def is_prefill(name, args):
    return name == "attend" and args["T"].rows > 16


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda name, args: args | {"scale": args["scale"] * 1.1} if is_prefill(name, args) else args, "in prefill"),
        (lambda name, args: None if name == "merge" else args, "in a long context"),
        (lambda name, args: 1 / 0 if is_prefill(name, args) else args, "raised ZeroDivisionError in prefill"),
    ],
)
@pytest.mark.parametrize("uncached", [False, True])
def test_with_no_right_kernel_planning_raises(change, reason, uncached):
    backend = proving("rocm")
    watch(backend, change)
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(hal.UnsupportedError, match=reason):
        backend.plan_uncached(SPEC, ATTENTION, META, length=1000) if uncached else backend.plan(SPEC, ATTENTION, META)
    warned_once(caught, reason)


class Torch(hal.Kernel):
    """The reference backend as a kernel, after `change` has edited the attention and the call."""

    name = "torch"

    def __init__(self, change):
        self.change = change

    def run(self, plan, step, call):
        attention, call = self.change(plan.attention, step, copy.copy(call))
        reference = hal.get_backend("reference")
        reference = reference.plan_class(reference, plan.spec, attention)
        reference.step = step if attention.key_ranges else dataclasses.replace(step, key_ranges=None)
        reference.attend(call)


def only(kernel):
    backend = proving("rocm")
    backend.kernels = (kernel,)
    return backend


OPTIONS = {
    **dict.fromkeys(("window", "chunk", "top_k"), HUGE),
    **dict.fromkeys(("sinks", "alibi", "mask", "key_ranges"), True),
    "softcap": 1e30,
    "scale": 1e-9,
}
TENSORS = {"sinks": "sinks", "alibi": "alibi_slopes", "mask": "mask", "top_k": "indices"}


@pytest.mark.parametrize("queries", ["decode", "prefill"])
@pytest.mark.parametrize("others", [False, True], ids=["alone", "with-all"])
@pytest.mark.parametrize("option", OPTIONS)
def test_an_ignored_option_shows_however_large_its_number(option, others, queries):
    def ignore(attention, step, call):
        if (step.q_lens.max() == 1) != (queries == "decode"):
            return attention, call
        if option in TENSORS:
            setattr(call, TENSORS[option], None)
        return dataclasses.replace(attention, **{option: getattr(ATTENTION, option)}), call

    attention = dataclasses.replace(ATTENTION, **OPTIONS if others else {option: OPTIONS[option]})
    meta = hal.ForwardMeta([[0]], [5], [1], key_ranges=[[0, 5]] if attention.key_ranges else None)
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match=f"output in {queries}"):
        only(Torch(ignore)).plan(dataclasses.replace(SPEC, block_size=2**30), attention, meta)


@pytest.mark.parametrize("drafts", [False, True], ids=["decode", "drafts"])
@pytest.mark.parametrize("heads", [1, 2, 4, 8])
def test_one_key_too_many_shows_whatever_the_sample_draws(heads, drafts):
    """A decode kernel's drafts share the first one's window, or else its window is too wide."""

    class Lax(Torch):
        def run(self, plan, step, call):
            super().run(plan, step, call)
            right, wider = call.out.clone(), dataclasses.replace(plan.attention, window=plan.attention.window + 1)
            Torch(lambda _, step, call: (wider, call)).run(plan, step, call)
            queries = step.q_lens.repeat_interleave(step.q_lens)
            later = torch.cat([torch.arange(count) > 0 for count in step.q_lens.tolist()])
            wrong = queries == 1 if not drafts else later & (queries * heads <= 16)
            call.out[~wrong] = right[~wrong]

    for block_size in (1, 2, 4, 7, 8, 16, 32, 48):
        backend = only(Lax(lambda attention, step, call: (attention, call)))
        spec, attention = (
            dataclasses.replace(SPEC, block_size=block_size),
            hal.AttentionSpec(num_heads=heads, window=500),
        )
        with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match=r"output in (decode|prefill)"):
            backend.plan(spec, attention, hal.ForwardMeta([[0]], [1], [1]))


class Rough(hal.Kernel):
    """Rounds whatever it can to the queries' dtype: scaled queries, keys, values, logits and probabilities."""

    name = "rough"

    def run(self, plan, step, call):
        reference, size, dtype = hal.get_backend("reference"), plan.spec.block_size, call.q.dtype
        for seq, tokens in enumerate(torch.arange(step.tokens).split(step.q_lens.tolist())):
            keys = torch.arange(step.kv_lens[seq, 0])
            slots = step.block_tables[seq, 0, keys // size] * size + keys % size
            key, value = (rows[:, 0].float() for rows in reference.read(call.layer, slots, dtype=dtype))
            logits = ((call.q[tokens] * plan.scale).float() @ key.T).to(dtype).float()
            logits.masked_fill_(keys > keys[-len(tokens) :, None, None], -math.inf)
            call.out[tokens] = (logits.softmax(-1).to(dtype).float() @ value).to(dtype)
            if call.lse is not None:
                call.lse[tokens] = logits.logsumexp(-1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [8, 96])
def test_a_kernel_that_only_rounds_more_is_trusted(dtype, head_dim):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=head_dim, dtype="int8")
    case = Problem(only(Rough()), spec, hal.AttentionSpec(num_heads=32), [(9, 1)], dtype)
    plan = case.backend.plan(spec, case.attention, case.meta)
    case.assert_close(plan.run(case.q, case.layer, return_lse=True), case.expected())
    assert plan.kernel == "rough"


class Spoilt(TritonKernel):
    name = "spoilt"

    def __init__(self, spoil):
        self.spoil = spoil

    def run(self, plan, state, call):
        super().run(plan, state, call)
        self.spoil(plan, call)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda plan, call: call.lse is not None and call.lse.add_(0.02),
        lambda plan, call: call.scores is not None and call.scores.mul_(1.02),
        lambda plan, call: call.q.dtype == torch.float16 and call.out.mul_(1.005),
        lambda plan, call: call.layer.spec.layout == "HND" and call.out.neg_(),
        lambda plan, call: call.mask.is_floating_point() and call.out.neg_(),
    ],
    ids=["lse", "scores", "dtype", "layout", "float-mask"],
)
def test_each_kind_of_run_is_proved_when_it_first_comes(spoil):
    backend, spec = proving("rocm"), dataclasses.replace(SPEC, dtype="int8")
    backend.kernels = Spoilt(spoil), Torch(lambda attention, step, call: (attention, call))
    attention = dataclasses.replace(ATTENTION, mask=True)
    case = Problem(backend, dataclasses.replace(spec, layout="HND"), attention, [(9, 1)], torch.float16, additive=True)
    plan = backend.plan(spec, attention, case.meta)
    assert plan.kernel == "spoilt"
    with pytest.warns(RuntimeWarning) as caught:
        results = plan.run(case.q, case.layer, return_lse=True, scores=torch.zeros(1, 1, 9), **case.options)
    warned_once(caught, "spoilt")
    assert "differs" in plan.passed_over["spoilt"]
    case.assert_close(results, case.expected())


@pytest.mark.parametrize("spoilt", [torch.isinf, lambda total: total == 0], ids=["overflows", "underflows"])
@pytest.mark.parametrize("sinks", [False, True])
def test_a_softmax_that_subtracts_no_maximum_is_passed_over(sinks, spoilt):
    class Naive(TritonKernel):
        def run(self, plan, state, call):
            call = dataclasses.replace(call, lse=torch.empty(call.q.shape[:2]))
            super().run(plan, state, call)
            call.out[spoilt(call.lse.exp())] = math.nan

    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="huge logits"):
        only(Naive()).plan(SPEC, dataclasses.replace(ATTENTION, sinks=sinks), META)


def test_a_kernel_that_gives_nan_for_a_wholly_masked_query_is_passed_over():
    kernel = Spoilt(lambda plan, call: call.out.div_(call.out.any(-1, keepdim=True)))
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match=r"in decode .* nan for 0"):
        only(kernel).plan(SPEC, dataclasses.replace(ATTENTION, mask=True), META)


def test_a_write_needs_all_its_programs():
    backend = proving("rocm")
    launch = backend.runtime.launch
    backend.runtime.launch = lambda kernel, grid, args, options: launch(kernel, (1,), args, options)
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="Its write differs"):
        backend.allocate(SPEC, 1)


@pytest.mark.parametrize("name", ["q", "value"])
def test_a_kernel_that_uses_an_input_as_scratch_is_passed_over(name):
    backend = proving("rocm")
    backend.kernels = Spoilt(lambda plan, call: (call.q if name == "q" else call.layer.value).zero_()), TritonKernel()
    with pytest.warns(RuntimeWarning) as caught:
        assert backend.plan(SPEC, ATTENTION, META).kernel == "triton"
    warned_once(caught, "spoilt", f"changed its input {name}")


def test_lengths_on_the_device_are_proved_too():
    backend = proving("rocm")
    watch(backend, lambda name, args: None if name == "settle" else args)
    plan = backend.plan(SPEC, ATTENTION, META)
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="differs"):
        plan.update(hal.ForwardMeta([[0]], [5], [1], max_kv_len=9))


def test_a_vendors_library_is_proved_like_our_own_kernels(monkeypatch):
    monkeypatch.setattr(xpu, "find_ipex", lambda device: Ipex(lambda out, *_, **__: out.zero_(), "", "NHD", False))
    monkeypatch.setattr(GpuPlan, "bounds_block_ids", False)
    spec = dataclasses.replace(SPEC, head_dim=64, block_size=64)
    with pytest.warns(RuntimeWarning, match="ipex"):
        plan = proving("xpu").plan(spec, ATTENTION, META)
    assert (plan.kernel, "differs" in plan.passed_over["ipex"]) == ("triton", True)


@pytest.mark.parametrize(
    ("name", "cache", "attention"),
    [
        ("cuda", {"dtype": "float8_e5m2", "scales": "head"}, {"window": 4096, "softcap": 50.0, "sinks": True}),
        ("rocm", {"dtype": "int4", "per_head": True}, OPTIONS | {"top_k": 3}),
        ("xpu", {"dtype": "nvfp4", "value_dtype": "int4", "head_dim": 48, "rotate": True}, {}),
        ("xpu", {"dtype": "float32", "num_kv_heads": 1, "latent_dim": 8}, {"scale": -30.0, "causal": False}),
    ],
)
def test_right_kernels_pass(name, cache, attention):
    spec = dataclasses.replace(SPEC, **{"num_kv_heads": 2} | cache)
    case = Problem(proving(name), spec, dataclasses.replace(ATTENTION, **attention), [(9, 1)])
    plan = case.backend.plan(spec, case.attention, case.meta)
    plan.run(case.q, case.layer, scores=torch.zeros(1, spec.num_kv_heads, 9), **case.options)
    assert plan.kernel == ("cuda-cpp" if name == "cuda" else "triton")


def test_the_long_sample_splits_both_decode_and_prefill_on_a_real_chip(monkeypatch):
    backend, attention, runs = fresh_emulator("rocm"), hal.AttentionSpec(num_heads=8, window=4096), []
    backend.runtime.processors, backend.runtime.least_keys = 132, 256
    monkeypatch.setattr(TiledRun, "launch", lambda run: runs.append(run.sizes))
    variant = samples.Variant(torch.bfloat16, "NHD", False)
    for batch in samples.batches(backend.device, dataclasses.replace(SPEC, num_kv_heads=2), attention, variant, 256):
        batch.fault(backend.plan(batch.spec, batch.attention, batch.meta))
    assert (runs[2].narrow, runs[2].wide) == (3, 2)


def test_a_verdict_is_reached_once_for_all_threads_instances_and_lengths():
    backend, together = proving("rocm"), threading.Barrier(3)
    launched = watch(backend)

    def plan(length):
        together.wait()
        return backend.plan_uncached(SPEC, ATTENTION, META, length=length)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(plan, (101, 102, 5003)))
    assert (launched.count("write"), launched.count("merge")) == (1, 1)
    other = type(backend)()
    other.runtime, count = backend.runtime, len(launched)
    other.plan_uncached(SPEC, ATTENTION, META, length=104)
    assert len(launched) == count


def test_a_proof_leaves_the_callers_random_numbers_cache_and_flag_alone():
    backend, state = proving("rocm"), torch.get_rng_state()
    layer, rows = backend.allocate(SPEC, 1), torch.ones(1, 1, 16, dtype=torch.bfloat16)
    backend.write(layer, rows, rows, [16])
    with torch.autocast("cpu"), torch.device("meta"):
        backend.plan(SPEC, ATTENTION, META)
    assert torch.equal(torch.get_rng_state(), state)
    assert not layer.key.any()
    with pytest.raises(hal.HalError, match="slot outside the layer"):
        backend.check_errors()


def test_a_lack_of_memory_is_not_held_against_a_kernel():
    backend = proving("rocm")
    with (
        mock.patch.object(TiledRun, "launch", side_effect=torch.OutOfMemoryError),
        pytest.raises(hal.HalError, match="Cannot allocate memory"),
    ):
        backend.plan(SPEC, ATTENTION, META)
    assert backend.plan(SPEC, ATTENTION, META).kernel == "triton"


def test_no_proof_is_captured():
    case = Problem(proving("rocm"), SPEC, ATTENTION, [(9, 1)])
    plan, graph = case.backend.plan(SPEC, ATTENTION, case.meta), Graph(case.backend)
    with graph.capture():
        case.backend.write(case.layer, case.key, case.value, case.slots)
        plan.run(case.q, case.layer)
        case.backend.allocate(dataclasses.replace(SPEC, head_dim=8), 1)
        with pytest.raises(hal.HalError, match="Run the step once before capturing it"):
            plan.run(case.q, case.layer, return_lse=True)
    assert len(graph.launches) == 2


def test_a_compiled_step_proves_outside_its_graph():
    case, graphs = Problem(proving("rocm"), SPEC, ATTENTION, [(9, 1)]), []
    plan = case.backend.plan(SPEC, ATTENTION, case.meta)

    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    def step(q):
        return plan.run(q, case.layer, return_lse=True)

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        case.assert_close(step(case.q), case.expected())
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_a_flag_that_nobody_reads_surfaces_in_a_later_step(name):
    case = Problem(fresh_emulator(name), SPEC, ATTENTION, [(9, 1)])
    plan = case.backend.plan(SPEC, ATTENTION, case.meta)
    with mock.patch.object(case.backend.runtime, "synchronize", pytest.fail):
        for _ in range(20):
            plan.update(case.meta)
    case.backend.write(case.layer, case.key[:1], case.value[:1], [10**6])
    with pytest.raises(hal.HalError, match="slot outside the layer"):
        for _ in range(9):
            plan.update(case.meta)
    for _ in range(20):
        plan.update(case.meta)
    case.backend.check_errors()


def test_the_conformance_suite_sees_the_kernels_own_fault(monkeypatch):
    monkeypatch.setattr(TritonKernel, "run", lambda self, plan, state, call: call.out.zero_())
    case = next(case for case in hal_conformance.cases("rocm", emulate=True) if case.name == "probe/mean")
    with pytest.raises(AssertionError) as failure:
        case.run()
    assert "plain torch" not in str(failure.value)
