"""OpenVINO 2026.4's paged attention, as a model of that one operation. It also writes the step's new tokens."""

import itertools

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
import torch.nn.functional as F
from openvino._pyopenvino.op import _PagedAttentionExtension

from benchmarks.peers.workloads import Problem, Run, head_major_cache

BLOCK_SIZE = 32  # its only one
# For each dtype that it computes in, the cache dtype of its tuned path.
CACHE = {torch.bfloat16: torch.bfloat16, torch.float32: torch.float16}
TYPES = {torch.bfloat16: ov.Type.bf16, torch.float16: ov.Type.f16, torch.float32: ov.Type.f32, torch.int32: ov.Type.i32}


def borrow(tensor: torch.Tensor) -> ov.Tensor:
    return ov.Tensor(tensor.reshape(-1).view(torch.uint8).numpy(), list(tensor.shape), TYPES[tensor.dtype])


def compile_for(problem: Problem, feed: dict[str, torch.Tensor]) -> ov.CompiledModel:
    inputs = []
    for name, tensor in feed.items():
        is_cache = "cache" in name
        shape = [-1] * 4 if is_cache else [-1, *tensor.shape[1:]][: tensor.ndim]
        inputs.append(
            ops.parameter(ov.PartialShape(shape), ov.Type.dynamic if is_cache else TYPES[tensor.dtype], name=name)
        )
        inputs[-1].output(0).set_names({name})
    # All its other inputs are for features that stay off: 0 is a zero, and a letter is an empty array of that type.
    off = {"0": np.int32(0), "i": np.zeros(0, np.int32), "f": np.zeros(0, np.float32), "b": np.zeros(0, np.uint8)}
    off["F"] = np.zeros((0,) * 4, np.float32)
    arguments = [
        *inputs[:-1],
        np.float32(problem.scale),
        off["0"],
        off["f"],
        inputs[-1],
        *map(off.get, "iiiff00F0iiiibi"),
    ]
    node = _PagedAttentionExtension(
        [(each if isinstance(each, ov.Node) else ops.constant(np.array(each))).output(0) for each in arguments]
    )
    for side, rows in (("k", problem.keys), ("v", problem.values)):
        node.get_rt_info()[f"num_{side}_heads"], node.get_rt_info()[f"{side}_head_size"] = rows.shape[1:]
    precisions = {
        "INFERENCE_PRECISION_HINT": TYPES[feed["q"].dtype],
        "KV_CACHE_PRECISION": TYPES[feed["key_cache.0"].dtype],
    }
    threads = {"NUM_STREAMS": 1, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return ov.Core().compile_model(ov.Model([node.output(0)], inputs), "CPU", precisions | threads)


def prepare(problem: Problem, dtype: torch.dtype) -> Run:
    work, lengths = problem.work, torch.tensor(problem.work.kv_lens).int()
    table, slots, blocks = problem.paging(BLOCK_SIZE)
    keys, values = (
        head_major_cache(rows.to(CACHE[dtype]), slots, blocks, BLOCK_SIZE) for rows in (problem.keys, problem.values)
    )
    layers = problem.layers(keys, values)
    newest = (lengths.cumsum(0)[:, None] + torch.arange(-work.queries, 0)).flatten()
    counts = (lengths + BLOCK_SIZE - 1) // BLOCK_SIZE
    rows = {"q": problem.q, "k": problem.keys[newest], "v": problem.values[newest]}
    feed = {name: tensor.flatten(1).to(dtype) for name, tensor in rows.items()} | {
        "key_cache.0": keys,
        "value_cache.0": values,
        "past_lens": lengths - work.queries,
        "query_starts": torch.arange(problem.seqs + 1).int() * work.queries,
        "blocks": table[torch.arange(table.shape[1]) < counts[:, None]],
        "block_starts": F.pad(counts.cumsum(0), (1, 0)).int(),
        "longest": lengths.max(),
    }
    request = compile_for(problem, feed).create_infer_request()
    for name, tensor in feed.items():
        request.set_tensor(name, borrow(tensor))
    borrowed = itertools.cycle([(borrow(key), borrow(value)) for key, value in layers])

    def run(_keep_alive: object = (feed, layers)) -> torch.Tensor:
        key, value = next(borrowed)
        request.set_tensor("key_cache.0", key)
        request.set_tensor("value_cache.0", value)
        super(ov.InferRequest, request).infer({}, True, False)  # the Python wrapper's dispatch is not its kernel's cost
        return torch.from_numpy(request.get_output_tensor(0).data).view(dtype)

    return run
