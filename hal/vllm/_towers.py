"""vLLM's `MMEncoderAttention`: the audio and vision encoders, which lie outside its attention backends."""

import torch
from vllm.model_executor.layers.attention import MMEncoderAttention

import hal
from hal.vllm._support import chosen_backend, require, unpaged_spec


def require_tower(head_size: int, dtype: torch.dtype) -> None:
    attention = hal.AttentionSpec(num_heads=1, causal=False, dtype=dtype)
    require("the model's audio or vision encoder", unpaged_spec(1, head_size, head_size, dtype), attention)


class Tower(MMEncoderAttention):
    """It is never built. Its method takes the place of `forward` in vLLM's class."""

    def forward_native(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        max_seqlen: torch.Tensor | None = None,
        sequence_lengths: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """query, key, value: [batch, length, heads, dim] or [batch, length, heads * dim]. The result is like query.

        `cu_seqlens` divides the length into images that do not see each other. The last two arguments repeat it.
        """
        by_head = (tensor.reshape(*tensor.shape[:2], -1, self.head_size) for tensor in (query, key, value))
        out: torch.Tensor = _attend(*by_head, cu_seqlens, self.scale)
        return out.view(query.shape)


# An operator, so that vLLM can compile an encoder around it.
@torch.library.custom_op("hal_vllm::attend_in_tower", mutates_args=())
def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, cu_seqlens: torch.Tensor | None, scale: float
) -> torch.Tensor:
    batch, q_len, heads, dim = query.shape
    q_lens, kv_lens = [q_len], [key.shape[1]]
    if cu_seqlens is not None:
        q_lens = kv_lens = cu_seqlens.diff().tolist()
    plan = chosen_backend().plan_uncached(
        unpaged_spec(key.shape[2], dim, dim, query.dtype),
        hal.AttentionSpec(num_heads=heads, scale=scale, causal=False),
        hal.ForwardMeta.contiguous(kv_lens * batch, q_lens * batch),
    )
    out = query.new_empty(query.shape)
    plan.run(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), out=out.flatten(0, 1))
    return out


@_attend.register_fake
def _traced(query: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(query.shape)
