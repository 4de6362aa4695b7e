"""What torch.compile traces in place of `write`, `read`, `run` and `select`: one call of an operator from `operators`.

No graph is given the cache. It has only a layer's handle, so it can neither copy the cache nor trip over layers that
are views of one buffer. Instead, every operator claims to change `ORDER`, which keeps the calls in their order.
As with any function, torch compiles once more when the number of tokens first changes.
"""

from typing import Any

import torch

from hal._backend.operands import output_dtype, written
from hal._core.formats import dtype_name, storage_dtype
from hal._core.layer import LayerCache, read_dtype
from hal._core.tensors import index_tensor
from hal._core.tracing import graph_tensors

with torch.inference_mode(False):
    ORDER = torch.zeros(1, device="cpu")


def write(backend: Any, layer: LayerCache, key: Any, value: Any, slot_mapping: Any, tokens: int | None) -> None:
    handles, (key, value) = (backend.compile_handle, layer.compile_handle), graph_tensors((key, value))
    torch.ops.hal.write(ORDER, *handles, parts(key), detached(value), _slots(slot_mapping), tokens)


def read(backend: Any, layer: LayerCache, slot_mapping: Any, dtype: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    spec, handles = layer.spec, (backend.compile_handle, layer.compile_handle)
    if dtype is None:
        dtype = read_dtype(layer)
    widths = [spec.head_dim, 0 if spec.latent_dim else spec.value_dim]
    wanted = dtype if isinstance(dtype, torch.dtype) else storage_dtype(dtype_name(dtype))
    key, value = torch.ops.hal.read(
        ORDER, *handles, _slots(slot_mapping), spec.num_kv_heads, widths, wanted, layer.device
    )
    return key, None if spec.latent_dim else value


def run(
    plan: Any,
    q: Any,
    q_scale: Any,
    dtypes: tuple[torch.dtype, ...],
    layer: LayerCache,
    return_lse: bool,
    out: Any,
    padded: bool,
    options: tuple[Any, ...],
    write: Any,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    key, value, slots = (None, None, None) if write is None else written(write)
    q, q_scale, target, options, key, value = graph_tensors((q, q_scale, out, options, key, value))
    rows = write is not None, parts(key), detached(value), _slots(slots)
    handles, queries = (plan.compile_handle, layer.compile_handle), parts(q)
    dtype = result_dtype(queries, target, dtypes)
    arguments = plan.spec.value_dim, dtype, return_lse, padded, *rows, *scales(q_scale), *map(detached, options)
    result, lse = torch.ops.hal.run(ORDER, *handles, queries, *arguments)
    result = into(out, target, result)
    return (result, lse) if return_lse else result


def select(plan: Any, q: Any, layer: LayerCache, weights: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    q, weights, mask = graph_tensors((q, weights, mask))
    handles, top_k = (plan.compile_handle, layer.compile_handle), plan.attention.top_k or 0
    indices: torch.Tensor = torch.ops.hal.select(ORDER, *handles, parts(q), top_k, detached(weights), detached(mask))
    return indices


def parts(key: Any) -> list[torch.Tensor]:
    """A key or a query as an operator takes it: no tensor, one, or MLA's two."""
    given = [] if key is None else key if isinstance(key, (tuple, list)) else [key]
    return [part.detach() for part in given]


def result_dtype(queries: list[torch.Tensor], out: torch.Tensor | None, dtypes: tuple[torch.dtype, ...]) -> torch.dtype:
    """That of the queries, unless they are fp8."""
    return queries[0].dtype if queries[0].itemsize > 1 else output_dtype(out, dtypes)


def scales(q_scale: Any) -> tuple[float | None, torch.Tensor | None]:
    """An operator has one argument for a number, and one for a tensor."""
    return (None, detached(q_scale)) if isinstance(q_scale, torch.Tensor) else (q_scale, None)


def detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Attention has no gradient here, as in an eager call."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def into(out: torch.Tensor | None, target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """`result`, or `out` with its numbers. `target` is `out` as the graph holds it.

    A misfit is refused when the graph runs, as `copy_` would convert it.
    """
    if out is None:
        return result
    if target.shape != result.shape or target.dtype != result.dtype or target.device != result.device:
        torch.ops.hal.refuse_out(ORDER, target.detach(), result)
    else:
        target.detach().copy_(result)
    return out


def _slots(slot_mapping: Any) -> Any:
    if not isinstance(slot_mapping, (range, list, tuple)):
        return graph_tensors(slot_mapping)
    if isinstance(slot_mapping, range):
        return torch.arange(slot_mapping.start, slot_mapping.stop, slot_mapping.step, device="cpu")
    if _may_compile_again():
        return torch.tensor(slot_mapping, device="cpu")
    # Each length of a list takes a graph of its own, and past its limit torch would give up without naming the cause.
    convert = torch.compiler.disable(index_tensor, reason="slot_mapping is a list. Pass an integer tensor instead.")
    return convert("slot_mapping", slot_mapping)


def _may_compile_again() -> bool:
    """Whether torch would make a further graph of the function that it is now compiling."""
    compiling = torch._guards.CompileContext.current_compile_id()  # noqa: SLF001 (torch has no public count)
    made = 0 if compiling is None else compiling.frame_compile_id or 0
    return made + 1 < torch._dynamo.config.recompile_limit  # noqa: SLF001


vars(_may_compile_again)["_dynamo_marked_constant"] = True  # `assume_constant_result` would import the compiler
