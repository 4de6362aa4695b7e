import contextlib
import sys
import threading

import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=1, head_dim=8, block_size=4, dtype="float32")
ATTENTION = hal.AttentionSpec(num_heads=1)
DECODE, PREFILL = hal.ForwardMeta([[0]], [3], [1]), hal.ForwardMeta([[0]], [4], [2])


class Marks(hal.Kernel):
    """Fills the output with its mark plus the planned length."""

    name, mark = "general", 100

    def unsupported(self, spec, attention, capacity):
        return "It has no softcap." if attention.softcap else None

    def plan(self, plan, step):
        return self.mark + step.max_kv_len

    def run(self, plan, state, call):
        call.out.fill_(state)


class Decodes(Marks):
    name, mark = "decode", 200

    def unsupported_step(self, plan, step):
        return "It only decodes." if step.tokens > 1 else None

    def unsupported_call(self, plan, call):
        return None if call.lse is None else "It gives no LSE."


class Untried(Marks):
    name, mark, opt_in = "untried", 300, True


class Lists(hal.Backend):
    name = "lists"
    capabilities = hal.Capabilities(dtypes=("float32",), softcap=True, lse=True)
    kernels = Untried(), Decodes(), Marks()


def mark(plan, **options):
    result = plan.run(torch.zeros(plan.step.tokens, 1, 8), plan.backend.allocate(SPEC, 1), **options)
    return (result[0] if options else result)[0, 0, 0].item()


def test_a_plan_takes_the_first_kernel_that_fits_and_says_why_not_the_others():
    plan = Lists().plan(SPEC, ATTENTION, DECODE)
    assert (plan.kernel, mark(plan)) == ("decode", 203)
    assert plan.passed_over == {
        "untried": "It runs only when asked for. Set HAL_KERNEL=untried.",
        "general": "decode comes before it.",
    }
    assert (mark(plan, return_lse=True), plan.kernel, plan.passed_over["decode"]) == (
        103,
        "general",
        "It gives no LSE.",
    )
    plan.update(PREFILL)
    assert (plan.kernel, plan.passed_over["decode"], mark(plan)) == ("general", "It only decodes.", 104)
    plan.update(DECODE)
    assert mark(plan) == 203


def test_the_environment_puts_a_kernel_first(monkeypatch):
    monkeypatch.setenv("HAL_KERNEL", "untried")
    assert mark(Lists().plan(SPEC, ATTENTION, DECODE)) == 303
    monkeypatch.setenv("HAL_KERNEL", "untied")
    assert "no such kernel" in Lists().plan(SPEC, ATTENTION, DECODE).passed_over["untied"]


def test_what_no_kernel_serves_is_unsupported():
    (reason,) = Lists().unsupported(SPEC, hal.AttentionSpec(num_heads=1, softcap=5))
    assert "general: It has no softcap." in reason


def test_a_plan_with_a_capacity_keeps_its_choice():
    plan = Lists().plan(SPEC, ATTENTION, DECODE, capacity=hal.Capacity(seqs=1, tokens=2, kv_len=4))
    with pytest.raises(hal.UnsupportedError, match="It only decodes"):
        plan.update(PREFILL)
    assert mark(plan) == 203
    with pytest.raises(hal.HalError, match="q_len=2"):
        Lists().plan(SPEC, ATTENTION, PREFILL, capacity=hal.Capacity(seqs=1, tokens=2, kv_len=4, q_len=1))


def test_an_interrupted_update_leaves_the_last_step(monkeypatch):
    plan = Lists().plan(SPEC, ATTENTION, DECODE)

    def interrupted(step):
        hal.BasePlan.schedule(plan, step)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(plan, "schedule", interrupted)
        plan.update(PREFILL)
    assert mark(plan) == 203


def test_update_beside_run_never_mixes_two_steps(backend):
    layer, q = backend.allocate(SPEC, 2), torch.zeros(1, 1, 8)
    layer.value[1] = 5
    small, big = hal.ForwardMeta([[1]], [1], [1]), hal.ForwardMeta([[0]] * 300, [4] * 300, [4] * 300)
    plan, outputs, interval = backend.plan(SPEC, ATTENTION, small), set(), sys.getswitchinterval()
    updater = threading.Thread(target=lambda: [plan.update(meta) for meta in (big, small) * 100])
    sys.setswitchinterval(1e-5)
    try:
        updater.start()
        while updater.is_alive():
            with contextlib.suppress(hal.HalError):
                outputs.add(plan.run(q, layer).sum().item())
    finally:
        sys.setswitchinterval(interval)
    assert outputs | {plan.run(q, layer).sum().item()} == {40}
