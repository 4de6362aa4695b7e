"""The three functions, with FlashAttention 2's signatures, and what torch.compile makes of them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import hal
from hal.flash_attn import _attention
from hal.flash_attn._plans import Result
from hal.flash_attn._route import Options


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends a batch of equally long sequences. The last query is aligned with the last key.

    Args:
        q: `[batch, queries, heads, dim]`, in float16, bfloat16 or float32.
        k: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, keys, kv_heads, value_dim]`.
        dropout_p: It must be 0.
        softmax_scale: The factor of the logits, by default `dim ** -0.5`.
        causal: Whether a query sees no key after its own position.
        window_size: How many keys a query sees to the left and to the right of its own. -1 is no limit.
        softcap: If it is some c above 0, a logit x becomes `c * tanh(x / c)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. A logit loses the slope times the distance to its key.
            Slopes of `[batch, heads]` take one run for each sequence.
        deterministic: It concerns only gradients, and so has no effect.
        return_attn_probs: Whether to return the LSE too.

    Returns:
        The output `[batch, queries, heads, value_dim]`. With `return_attn_probs`, a triple of that, the float32 LSE
        `[batch, heads, queries]`, and the empty tensor that FlashAttention gives for probabilities without dropout.

    Raises:
        UnsupportedError: For dropout, for gradients, or for an option that the backend lacks.
        HalError: If an argument is wrong.
    """
    options = Options.parse(softmax_scale, causal, window_size, softcap, return_attn_probs)
    return _without_append(dropout_p, q, k, v, options, alibi_slopes, [])


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attends sequences of any lengths that lie back to back. The other arguments are those of `flash_attn_func`.

    Args:
        q: `[tokens, heads, dim]`. Rows that belong to no sequence give 0.
        k: `[keys, kv_heads, dim]`, or with a `block_table` a cache as `flash_attn_with_kvcache` takes it.
        v: The values, shaped likewise.
        cu_seqlens_q: `[batch + 1]`, the offsets at which the sequences' queries start, and the last one's end.
        cu_seqlens_k: The same for the keys. With a table for each head it is `[batch * kv_heads + 1]`, or
            `[batch + 1]` if the heads are equally long.
        max_seqlen_q: It is not needed, since the offsets give every length.
        max_seqlen_k: Likewise.
        block_table: `[batch, blocks]`, or `[batch, kv_heads, blocks]`.

    Returns:
        The output `[tokens, heads, value_dim]`. With `return_attn_probs`, a triple of that, the float32 LSE
        `[heads, tokens]` and an empty tensor.
    """
    options = Options.parse(softmax_scale, causal, window_size, softcap, return_attn_probs)
    return _without_append(dropout_p, q, k, v, options, alibi_slopes, [cu_seqlens_q, cu_seqlens_k, block_table])


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends keys and values to a cache, and attends over it. The other arguments are those of `flash_attn_func`.

    The visible keys are copied in each call if the backend cannot read the cache in place, for its head size, its block
    size or a layout of the backend's own. On a GPU, the call waits for lengths on the device only in that case, or with
    left padding, a window that sees ahead, or slopes of `[batch, heads]`. Indices may be int32 or int64. The last plan
    of each of 64 kinds of call is kept, but none of the caller's tensors.

    Args:
        q: `[batch, queries, heads, dim]`.
        k_cache: `[rows, length, kv_heads, dim]`, or with a `block_table` `[blocks, block_size, kv_heads, dim]`. With a
            table for each head it is `[blocks, block_size, dim]`.
        v_cache: The values, shaped likewise.
        k: `[batch, new, kv_heads, dim]`, to be stored from position `cache_seqlens` on, which is left as it is.
        v: The new values, shaped likewise.
        rotary_cos: `[positions, rotary_dim / 2]`. It turns `k` and `q` at the positions from `cache_seqlens` on. With
            neither `causal` nor a window, every query is at `cache_seqlens` itself.
        rotary_sin: Likewise.
        cache_seqlens: An int or `[batch]`: the lengths before the append, left padding included. With a table for
            each head it may be `[batch, kv_heads]`, or the same numbers flat. By default the cache is full.
        cache_batch_idx: `[batch]`, the row of the cache that each sequence has.
        cache_leftpad: `[batch]`, the position of each sequence's first key.
        block_table: `[batch, blocks]`, or `[batch, kv_heads, blocks]`.
        rotary_interleaved: Whether a pair is two neighbouring columns, or else two that are `rotary_dim / 2` apart.
        num_splits: It has no effect, since each backend divides its own work.
        return_softmax_lse: Whether to return the LSE too.

    Returns:
        The output `[batch, queries, heads, value_dim]`, or that and the float32 LSE `[batch, heads, queries]`.
    """
    attend = _attention.on_cache
    if is_dynamo_compiling():  # a graph that changed the cache might copy it whole
        attend = torch.compiler.disable(attend, reason="flash_attn_with_kvcache runs between graphs. Drop fullgraph.")
    options = Options.parse(softmax_scale, causal, window_size, softcap, return_softmax_lse)
    rotary = None if rotary_cos is None and rotary_sin is None else (rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = attend(
        q,
        k_cache,
        v_cache,
        options,
        alibi_slopes,
        k,
        v,
        rotary,
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        block_table,
    )
    return out if lse is None else (out, lse)


def _without_append(dropout_p: Any, q: Any, k: Any, v: Any, options: Options, slopes: Any, varlen: list[Any]) -> Any:
    """`varlen` is empty, or holds the two offsets and the block table."""
    if dropout_p:
        raise hal.UnsupportedError(f"dropout_p is {dropout_p!r}, but kv-hal only does inference. Pass 0.0.")
    if not is_dynamo_compiling():
        out, lse = _attend(q, k, v, slopes, varlen, options)
    elif all(x is None or isinstance(x, Tensor) for x in (q, k, v, slopes, *varlen)):
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            _attention.refuse_gradients(name, tensor)
        out, lse = torch.ops.hal.flash_attn(q, k, v, None if slopes is None else slopes.detach(), varlen, *options)
    else:
        attend = torch.compiler.disable(_attend, reason="Other frameworks' tensors are attended between graphs.")
        out, lse = attend(q, k, v, slopes, varlen, options)
    return (out, lse, out.new_empty(0)) if options.lse else out


def _attend(q: Any, k: Any, v: Any, slopes: Any, varlen: list[Any], options: Options) -> Result:
    if varlen:
        return _attention.on_offsets(q, k, v, options, slopes, *varlen)
    return _attention.on_cache(q, k, v, options, slopes, names=("k", "v"))


def _operator(q: Tensor, k: Tensor, v: Tensor, slopes: Any, varlen: list[Any], *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = _attend(q, k, v, slopes, varlen, Options(*options))
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _fake_operator(q: Tensor, k: Tensor, v: Tensor, slopes: Any, varlen: Any, *options: Any) -> tuple[Tensor, Tensor]:
    lse = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if Options(*options).lse else (0,)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse, dtype=torch.float32)


_LIBRARY = torch.library.Library("hal", "FRAGMENT")
_LIBRARY.define(
    "flash_attn(Tensor q, Tensor k, Tensor v, Tensor? slopes, Tensor?[] varlen, "
    "float? scale, SymInt before, SymInt after, float softcap, bool lse) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),  # a replay would keep one step's plan
)
_LIBRARY.impl("flash_attn", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("hal::flash_attn", _fake_operator, lib=_LIBRARY)
