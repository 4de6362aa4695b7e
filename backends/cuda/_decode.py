"""The entry in cuda's list of kernels that decodes in CUDA C++."""

import torch

import hal
from hal_backends._gpu.plan import GpuPlan, Uploaded
from hal_backends._gpu.tiled import TiledRun
from hal_backends._gpu.vendors import Library, first_reason, rule_in_use
from hal_backends.cuda import _launches
from hal_backends.cuda._launches import DECODE_ROWS, DECODE_WIDTH, LOAD_BYTES, Launcher


class CudaDecode(hal.Kernel[GpuPlan, Uploaded]):
    """CUDA C++ takes the sequences with few queries. Triton takes the rest of the step, and the merge of splits."""

    name = "cuda-cpp"

    def __init__(self, launcher: Library[Launcher], fp8: tuple[str, ...]) -> None:
        """fp8: the formats that the chip converts."""
        self._launcher, self._formats = launcher, ("float16", "bfloat16", "int8", *fp8)

    def unsupported(
        self, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None
    ) -> str | None:
        per_load, dims = LOAD_BYTES // spec.storage_dtype.itemsize, (spec.head_dim, spec.value_dim)
        reason = _launches.unknown_format(spec) or first_reason(
            (spec.latent_dim is not None, "It has no MLA."),
            (spec.dtype not in self._formats, f"It does not read a {spec.dtype} cache on this chip."),
            (max(dims) > DECODE_WIDTH, f"It takes heads up to {DECODE_WIDTH} wide."),
            (any(dim % per_load for dim in dims), f"It takes rows that are a multiple of {LOAD_BYTES} bytes."),
            (attention.num_heads > DECODE_ROWS * spec.num_kv_heads, f"It takes query groups of up to {DECODE_ROWS}."),
        )
        return reason or rule_in_use(attention) or self._launcher.why_missing

    def unsupported_step(self, plan: GpuPlan, step: hal.Step) -> str | None:
        if plan.capacity is None and step.tokens and not plan.upload(step).sizes.narrow:
            return "It takes only sequences with few queries, and this step has none."
        return None

    def unsupported_call(self, plan: GpuPlan, call: hal.AttentionCall) -> str | None:
        if call.q.dtype == torch.float32:
            return "It takes only 16-bit queries."
        if not _launches.rows_are_aligned(call.q, call.layer):
            return f"It needs every query, key and value to start on {LOAD_BYTES} bytes."
        return None

    def plan(self, plan: GpuPlan, step: hal.Step) -> Uploaded:
        return plan.upload(step)

    def run(self, plan: GpuPlan, state: Uploaded, call: hal.AttentionCall) -> None:
        TiledRun(plan, call, *plan.work_for(state, call)).launch(self._decode)

    def _decode(self, run: TiledRun) -> None:
        self._launcher.require().launch(_launches.decode(run))
