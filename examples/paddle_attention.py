"""Attention for an engine on Paddle, with FastDeploy's cache shapes and the fields of its `ForwardMeta`.

Paddle owns every tensor, and kv-hal works on them in place. With `--numpy`, numpy stands in for Paddle. FastDeploy's
own backends also apply the rotary embedding, which here is left to the model.
"""

import argparse
import importlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import hal

LAYERS, HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE, BLOCKS = 2, 8, 2, 64, 64, 8


@dataclass
class ForwardMeta:
    """The fields that attention needs. A request keeps its row from step to step, so some rows are idle."""

    seq_lens_this_time: Any
    """`[rows, 1]`: the tokens that run in this step, or 0 for an idle row."""
    seq_lens_encoder: Any
    """`[rows, 1]`: those of them that belong to a prompt. It is not read, as one plan serves prompts and decodes."""
    seq_lens_decoder: Any
    """`[rows, 1]`: the tokens that are in the cache already."""
    cu_seqlens_q: Any
    """`[rows + 1]`: where each row's tokens start."""
    batch_id_per_token: Any
    """`[tokens]`: each token's row."""
    block_tables: Any
    """`[rows, blocks]`, padded with -1."""
    caches: list[Any]
    """The keys and then the values of each layer."""


class HalAttentionBackend:
    """It plans once for each step, in `init_attention_metadata`, and runs each layer in `forward_mixed`."""

    def __init__(self, framework: Any, dtype: str) -> None:
        self.framework, self.backend = framework, hal.get_backend(device="cpu")
        sizes = {"num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "block_size": BLOCK_SIZE}
        self.spec = hal.CacheSpec(**sizes, dtype=dtype, layout="HND")

    def get_kv_cache_shape(self, max_num_blocks: int) -> tuple[tuple[int, ...], ...]:
        """Both are `[max_num_blocks, kv_num_heads, block_size, head_dim]`."""
        return self.backend.get_kv_cache_shape(self.spec, max_num_blocks)

    def init_attention_metadata(self, meta: ForwardMeta) -> None:
        cached, rows = hal.as_tensor(meta.seq_lens_decoder).flatten(), hal.as_tensor(meta.batch_id_per_token)
        positions = cached[rows] + torch.arange(len(rows)) - hal.as_tensor(meta.cu_seqlens_q)[rows]
        blocks = hal.as_tensor(meta.block_tables)[rows, positions // BLOCK_SIZE]
        self.slots = blocks.long() * BLOCK_SIZE + positions % BLOCK_SIZE
        kv_lens = cached + hal.as_tensor(meta.seq_lens_this_time).flatten()
        batch = hal.ForwardMeta(meta.block_tables, kv_lens, cu_seqlens_q=meta.cu_seqlens_q)
        self.plan = self.backend.plan(self.spec, hal.AttentionSpec(num_heads=HEADS), batch)

    def forward_mixed(self, qkv: Any, layer_id: int, meta: ForwardMeta) -> Any:
        """From the fused projection `[tokens, (heads + 2 * kv_heads) * head_dim]` to `[tokens, heads * head_dim]`."""
        layer = self.backend.wrap(self.spec, meta.caches[2 * layer_id], meta.caches[2 * layer_id + 1])
        q, k, v = hal.as_tensor(qkv).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.backend.write(layer, k, v, self.slots)
        out = self.framework.empty([len(q), HEADS, HEAD_DIM], dtype=qkv.dtype)
        self.plan.run(q, layer, out=out)
        return out.reshape([len(q), HEADS * HEAD_DIM])


def dense_attention(qkv: np.ndarray) -> np.ndarray:
    """Causal attention over all of one request's tokens, with no cache."""
    q, k, v = np.split(qkv.astype(np.float64).reshape(len(qkv), -1, HEAD_DIM), [HEADS, HEADS + KV_HEADS], axis=1)
    k, v = (x.repeat(HEADS // KV_HEADS, axis=1) for x in (k, v))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / HEAD_DIM**0.5))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v).reshape(len(qkv), -1)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numpy", action="store_true", help="use numpy in place of Paddle")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    options = parser.parse_args(arguments)
    if options.numpy and options.dtype == "bfloat16":
        parser.error("numpy has no bfloat16.")
    try:
        framework = importlib.import_module("numpy" if options.numpy else "paddle")
    except ModuleNotFoundError:
        parser.error("Paddle is not installed. Run `pip install paddlepaddle`, or pass --numpy.")
    if not options.numpy:
        framework.set_device("cpu")

    def tensor(numbers: Any, dtype: str = "int32") -> Any:
        return (np.asarray if options.numpy else framework.to_tensor)(numbers).astype(dtype)

    attention = HalAttentionBackend(framework, options.dtype)
    caches = [framework.zeros(shape, options.dtype) for shape in attention.get_kv_cache_shape(BLOCKS) * LAYERS]
    tables = tensor([[5, 2, -1], [-1, -1, -1], [7, 0, -1]])
    projections = np.random.default_rng(0).standard_normal((LAYERS, 3, 80, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
    expected = [[dense_attention(request) for request in layer] for layer in projections]
    cached, error = np.zeros(3, int), 0.0
    # A prompt and a chunk of another, then a decode beside the second chunk, then decodes. Row 1 stays idle.
    for counts in np.array([[63, 0, 40], [1, 0, 30], [1, 0, 1], [0, 0, 1]]):
        meta = ForwardMeta(
            seq_lens_this_time=tensor(counts[:, None]),
            seq_lens_encoder=tensor((counts * (counts > 1))[:, None]),
            seq_lens_decoder=tensor(cached[:, None]),
            cu_seqlens_q=tensor([0, *counts.cumsum().tolist()]),
            batch_id_per_token=tensor(np.arange(3).repeat(counts)),
            block_tables=tables,
            caches=caches,
        )
        attention.init_attention_metadata(meta)
        for layer_id in range(LAYERS):
            qkv, wanted = (
                np.concatenate([x[layer_id][row][cached[row] :][: counts[row]] for row in range(3)])
                for x in (projections, expected)
            )
            out = attention.forward_mixed(tensor(qkv, options.dtype), layer_id, meta)
            error = np.maximum(error, np.abs(np.asarray(out.astype("float64")) - wanted).max())
        cached += counts

    filled = int(np.asarray(caches[0].astype("float32")).any(axis=(1, 3)).sum())
    print(f"{framework.__name__} {framework.__version__}'s own cache holds {filled} of {cached.sum()} tokens.")
    print(f"The largest error against dense attention is {error:.1e}.")
    return 0 if filled == cached.sum() and error < (1e-4 if options.dtype == "float32" else 5e-2) else 1


if __name__ == "__main__":
    sys.exit(main())
