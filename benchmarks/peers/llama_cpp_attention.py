"""llama.cpp's attention, as the graph that it builds from ggml's operations, on a padded and contiguous cache."""

import ctypes
import functools
import importlib.util
import itertools
import os
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

from benchmarks.peers.workloads import Problem, Run

GGML_TYPE = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
PADDING = 64  # llama.cpp pads to 256 tokens. This is enough for its fast paths, and spares it work.


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


SIGNATURES = {
    "backend_reg_by_name": (c_void_p, c_char_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_init_by_name": (c_void_p, c_char_p, c_char_p),
    "backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "init": (c_void_p, InitParams),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "flash_attn_ext": (*[c_void_p] * 6, *[c_float] * 3),
    "soft_max_ext_inplace": (*[c_void_p] * 4, *[c_float] * 2),
    "mul_mat": (c_void_p,) * 4,
    "permute": (*[c_void_p] * 3, *[c_int] * 4),
    "cont": (c_void_p,) * 3,
}
"""From ggml.h and ggml-backend.h: each function's result, and then its parameters."""


def library_folder() -> Path:
    if folder := os.environ.get("GGML_FOLDER"):
        return Path(folder).resolve()
    if package := importlib.util.find_spec("llama_cpp"):
        return Path(package.origin).with_name("lib")
    raise RuntimeError("install llama-cpp-python, or pass --ggml")


@functools.cache
def load() -> tuple[ctypes.CDLL, int]:
    """ggml, and its CPU backend with torch's number of threads and width of vectors."""
    folder, vectors = library_folder(), torch.backends.cpu.get_cpu_capability()
    ggml = ctypes.CDLL(str(folder / "libggml.so"))
    for name, (result, *parameters) in SIGNATURES.items():
        function = getattr(ggml, f"ggml_{name}")
        function.restype, function.argtypes = result, parameters
    if not (registry := ggml.ggml_backend_reg_by_name(b"CPU")):
        raise RuntimeError(f"{folder} has no backend for this processor")
    address = functools.partial(ggml.ggml_backend_reg_get_proc_address, registry)
    features = CFUNCTYPE(POINTER(Feature), c_void_p)(address(b"ggml_backend_get_features"))(registry)
    names = {feature.name.decode() for feature in itertools.takewhile(lambda feature: feature.name, features)}
    built_for = next((name for name in ("AVX512", "AVX2") if name in names), "less than AVX2")
    if vectors.startswith("AVX") and built_for != vectors:
        raise RuntimeError(f"its build is for {built_for}, while the others use {vectors}")
    backend = ggml.ggml_backend_init_by_name(b"CPU", None)
    CFUNCTYPE(None, c_void_p, c_int)(address(b"ggml_backend_set_n_threads"))(backend, torch.get_num_threads())
    return ggml, backend


def prepare(problem: Problem, dtype: torch.dtype, flash: bool) -> Run:
    """Without `flash`, it is two matrix products and a softmax, and the values are stored transposed."""
    (ggml, backend), work = load(), problem.work
    length = max(work.kv_lens) + -max(work.kv_lens) % PADDING
    keys, values = (problem.padded(rows, dtype, length) for rows in (problem.keys, problem.values))
    layers = problem.layers(keys, values if flash else values.mT.contiguous())
    nodes = torch.empty(len(layers) << 20, dtype=torch.uint8)
    context, held = ggml.ggml_init(InitParams(nodes.nbytes, nodes.data_ptr(), no_alloc=True)), [nodes]

    def stored_in(tensor: torch.Tensor, node: int | None = None) -> int:
        """torch owns all the memory, so that it has huge pages. Without a node, the tensor is an input."""
        node = node or ggml.ggml_new_tensor_4d(context, GGML_TYPE[tensor.dtype], *reversed(tensor.shape))
        buffer = ggml.ggml_backend_cpu_buffer_from_ptr(tensor.data_ptr(), tensor.nbytes)
        ggml.ggml_backend_tensor_alloc(buffer, node, tensor.data_ptr())
        held.append(tensor)
        return node

    last = torch.tensor(work.kv_lens).view(-1, 1, 1, 1) + torch.arange(-work.queries, 0)[:, None]
    bias = torch.where(torch.arange(length) <= last, 0, -torch.inf)
    mask = stored_in(bias.half() if flash else bias)
    q = stored_in(problem.q.unflatten(0, (problem.seqs, -1)).transpose(1, 2).contiguous().float())
    out = torch.empty(problem.seqs, work.queries, work.heads, problem.values.shape[2])
    logits, by_head = torch.empty(problem.seqs, work.heads, work.queries, length), torch.empty_like(out)

    def graph(k: int, v: int) -> int:
        if flash:
            result = ggml.ggml_flash_attn_ext(context, q, k, v, mask, problem.scale, 0, 0)
        else:
            weights = stored_in(logits, ggml.ggml_mul_mat(context, k, q))
            weights = ggml.ggml_soft_max_ext_inplace(context, weights, mask, problem.scale, 0)
            result = stored_in(by_head, ggml.ggml_mul_mat(context, v, weights))
            result = ggml.ggml_cont(context, ggml.ggml_permute(context, result, 0, 2, 1, 3))
        made = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(made, stored_in(out, result))
        return made

    graphs = itertools.cycle([graph(stored_in(k), stored_in(v)) for k, v in layers])

    def run(_keep_alive: object = held) -> torch.Tensor:
        if status := ggml.ggml_backend_graph_compute(backend, next(graphs)):
            raise RuntimeError(f"ggml's status is {status}")
        return out

    return run
