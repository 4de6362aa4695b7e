"""FlashAttention 2's three inference calls, on any backend. Change the import, and keep the arguments."""

from hal.flash_attn._calls import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
