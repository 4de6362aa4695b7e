"""What vLLM does on a GPU: a drafter's passes, and lengths that stay on the device."""

import pytest

import hal
from hal.vllm._batch import Batch
from hal_backends._gpu.runtime import triton_kernels
from hal_backends.rocm import RocmBackend
from tests.vllm.official.engines import MLA, assert_follows, generate, random_prompts, save_tiny, started
from tests.vllm.official.test_identity import tuned

triton = pytest.importorskip("triton", reason="the oldest release runs without it, and the others cannot")
pytestmark = pytest.mark.usefixtures("calls")


@pytest.fixture
def steps(monkeypatch):
    """Makes the backend an emulated GPU's, and gives the steps that it plans."""
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False  # the emulator has its own way into the interpreter
        triton_kernels()
    backend, steps = RocmBackend.emulator(), []
    backend.proves_kernels, plan = False, backend.plan

    def recording_plan(*arguments):
        made = plan(*arguments)
        steps.append(made.step)
        return made

    monkeypatch.setattr(backend, "plan", recording_plan)
    monkeypatch.setattr("hal.vllm._support._backend_on", lambda device, name: backend)
    return steps


def assert_speculates(folder, prompts):
    """The draft model differs a little, so that some of its tokens are rejected."""
    model = save_tiny(folder, "llama")
    save_tiny(folder / "draft", "llama")
    tuned(model, 0.02).save_pretrained(folder / "draft")
    drafter = {"method": "draft_model", "model": str(folder / "draft"), "num_speculative_tokens": 3}
    with started(folder, speculative_config=drafter, disable_log_stats=False, max_num_batched_tokens=48) as llm:
        for result in generate(llm, prompts):
            assert_follows(model, result)
        counts = {each.name: each for each in llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{name}_tokens"].value for name in ("accepted", "draft"))
    assert 0 < accepted < drafted


def test_a_draft_model(tmp_path):
    assert_speculates(tmp_path, random_prompts(63, 16, 1))


def test_a_draft_model_on_an_emulated_gpu(tmp_path, steps, monkeypatch):
    monkeypatch.setattr(Batch, "kv_lens", property(lambda _: pytest.fail("The lengths were fetched.")))
    assert_speculates(tmp_path, random_prompts(16, 3))
    assert steps and all(step.device_kv_lens is not None for step in steps)


@pytest.mark.parametrize(
    ("family", "config"), [("mistral", {"sliding_window": 8}), ("deepseek_v2", MLA)], ids=["window", "mla"]
)
def test_an_emulated_gpu(tmp_path, steps, family, config):
    model = save_tiny(tmp_path, family, **config)
    with started(tmp_path, max_num_batched_tokens=16) as llm:
        for result in generate(llm, random_prompts(20, 3)):
            assert_follows(model, result)
    assert any(step.device_kv_lens is not None for step in steps)


def test_a_bound_that_is_too_low_stops_the_step(tmp_path, steps, monkeypatch):
    save_tiny(tmp_path, "llama")
    with started(tmp_path) as llm:
        monkeypatch.setattr(Batch, "bounds", property(lambda _: 20, lambda *_: None), raising=False)
        with pytest.raises(hal.HalError, match="above max_kv_len"):
            generate(llm, random_prompts(20))
