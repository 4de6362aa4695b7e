"""The state that a recurrent layer keeps for each sequence, as transformers keeps it, on one rank.

A mechanism is recognised by the keys that configure it. A convolution keeps its whole kernel's width of inputs in the
model's dtype, and most recurrences keep float32.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field
from hal.models._families import Facts
from hal.models._view import View


@dataclass(frozen=True)
class StateLayer:
    """One layer's config and its attention, if it has that too. `dtype` is the model's."""

    config: View
    attention: Facts | None
    dtype: torch.dtype
    tp_size: int

    def split(self, name: str, dtype: torch.dtype, runs: list[tuple[int, int]], rest: tuple[int, ...] = ()) -> Field:
        """A field whose first axis is made of runs of (heads, items in a head). Ranks share out each run's heads."""
        for heads, _ in runs:
            if heads % self.tp_size and self.tp_size % heads:
                raise HalError(
                    f"{heads} heads of recurrent state cannot be split over tp_size {self.tp_size}. "
                    "Use a TP that divides them."
                )
        own = tuple(max(1, heads // self.tp_size) * width for heads, width in runs)
        replicated = any(heads < self.tp_size for heads, _ in runs)  # `shards` cannot describe a head on several ranks
        return Field(name, dtype, (sum(own), *rest), per="sequence", shards=None if replicated else own)

    def convolution(self, runs: list[tuple[int, int]], width: int) -> Field:
        return self.split("conv", self.dtype, runs, (width,))

    def recurrence(self, heads: int, *shape: int) -> Field:
        return self.split("recurrent", torch.float32, [(heads, 1)], shape)


def _size(config: View, *synonyms: str) -> int:
    return config.size(next((key for key in synonyms if config.option(key) is not None), synonyms[0]))


def _expanded(config: View) -> int:
    key = "mamba_expand" if config.option("mamba_expand") is not None else "expand"
    channels = int(values.positive(key, config.get(key)) * config.size("hidden_size"))
    return values.integer(f"{key} times hidden_size", channels)


def _delta_net(layer: StateLayer, key_heads: int, key_dim: int, value_heads: int, value_dim: int) -> list[Field]:
    runs = [(key_heads, key_dim), (key_heads, key_dim), (value_heads, value_dim)]
    width = layer.config.size("linear_conv_kernel_dim")
    return [layer.convolution(runs, width), layer.recurrence(value_heads, key_dim, value_dim)]


def _gated_delta_net(layer: StateLayer) -> list[Field]:
    keys = "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim"
    return _delta_net(layer, *map(layer.config.size, keys))


def _kimi_delta_attention(layer: StateLayer) -> list[Field]:
    heads, dim = layer.config.size("linear_num_heads"), layer.config.size("linear_head_dim")
    return _delta_net(layer, heads, dim, heads, dim)


def _mamba_2(layer: StateLayer) -> list[Field]:
    config = layer.config
    heads = _size(config, "mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
    dim = _size(config, "mamba_headdim", "mamba_d_head", "mamba_head_dim", "head_dim")
    groups = _size(config, "mamba_n_groups", "mamba_ngroups", "n_groups")
    state = _size(config, "mamba_d_state", "ssm_state_size", "state_size")
    runs = [(heads, dim), (groups, state), (groups, state)]
    return [layer.convolution(runs, _size(config, "mamba_d_conv", "conv_kernel")), layer.recurrence(heads, dim, state)]


def _mamba(layer: StateLayer) -> list[Field]:
    config = layer.config
    channels, state = _expanded(config), _size(config, "mamba_d_state", "state_size")
    convolution = layer.convolution([(channels, 1)], _size(config, "mamba_d_conv", "conv_kernel"))
    return [convolution, layer.recurrence(channels, state)]


def _short_convolution(layer: StateLayer) -> list[Field]:
    return [layer.convolution([(layer.config.size("hidden_size"), 1)], layer.config.size("conv_L_cache"))]


def _lightning_attention(layer: StateLayer) -> list[Field]:
    config = layer.config
    dim = config.width_of_a_head() if config.get("head_dim") is None else config.size("head_dim")
    return [layer.split("recurrent", layer.dtype, [(config.size("num_attention_heads"), 1)], (dim, dim))]


def _gated_recurrent_unit(layer: StateLayer) -> list[Field]:
    channels, width = layer.config.size("lru_width"), layer.config.size("conv1d_width", least=2)
    return [layer.convolution([(channels, 1)], width - 1), layer.recurrence(channels)]


def _matrix_lstm(layer: StateLayer) -> list[Field]:
    heads, key_dim, value_dim = map(layer.config.size, ("num_heads", "qk_head_dim", "v_head_dim"))
    shapes = {"cell": (key_dim, value_dim), "normaliser": (key_dim,), "maximum": (1,)}
    return [layer.split(name, layer.dtype, [(heads, 1)], shape) for name, shape in shapes.items()]


def _rwkv(layer: StateLayer) -> list[Field]:
    shape = (layer.config.size("hidden_size"),)
    inputs = [Field(name, layer.dtype, shape, per="sequence") for name in ("feed_forward_input", "attention_input")]
    return inputs + [layer.split(x, torch.float32, [(*shape, 1)]) for x in ("numerator", "denominator", "maximum")]


def _convolved_queries_and_keys(layer: StateLayer, attention: Facts) -> list[Field]:
    """Besides the convolution, it keeps the half of each value that comes from the token before."""
    width = layer.config.size("cca_time0") + layer.config.size("cca_time1") - 2
    runs = [(attention.heads, attention.head_dim), (attention.kv_heads, attention.head_dim)]
    delayed = Field("recurrent", layer.dtype, (attention.kv_heads * attention.head_dim // 2,), per="sequence")
    return [layer.convolution(runs, width), delayed]


def _convolved_keys_and_outputs(layer: StateLayer, attention: Facts) -> list[Field]:
    runs, width = [(attention.kv_heads, attention.head_dim)], layer.config.size("conv_kernel_size")
    inputs = [layer.split(name, torch.float32, runs, (width,)) for name in ("key_conv", "value_conv")]
    shape = layer.config.size("hidden_size"), width
    return inputs + [Field(name, torch.float32, shape, per="sequence") for name in ("attention_conv", "mlp_conv")]


# Each mechanism is listed under a key that marks it. The first of these keys that a config has decides.
_MECHANISMS: dict[str, Callable[[StateLayer], list[Field]]] = {
    "linear_num_value_heads": _gated_delta_net,
    "linear_num_heads": _kimi_delta_attention,
    **dict.fromkeys(("mamba_n_groups", "mamba_ngroups", "n_groups"), _mamba_2),
    **dict.fromkeys(("mamba_d_state", "state_size"), _mamba),
    "conv_L_cache": _short_convolution,
    "linear_attn_alpha_factor": _lightning_attention,
    "conv1d_width": _gated_recurrent_unit,
    "qk_dim_factor": _matrix_lstm,
    "rescale_every": _rwkv,
}
_WITHIN_ATTENTION: dict[str, Callable[[StateLayer, Facts], list[Field]]] = {
    "cca_time0": _convolved_queries_and_keys,
    "conv_kernel_size": _convolved_keys_and_outputs,
}


def states_of(layer: StateLayer, index: int, is_recurrent: bool) -> Iterator[tuple[Field, ...]]:
    """The fields of each of a layer's modules that keeps state."""
    config = layer.config
    if index + 1 in (config.option("ple_layer_ids") or ()):  # embeddings of the latest n-grams, and their convolution
        order, channels = config.size("ngram_size", least=2), config.size("hc_count") * config.size("hidden_size")
        shape = channels, (config.size("ple_conv_kernel_size", least=2) - 1) * order
        yield Field("conv", layer.dtype, shape, per="sequence"), Field("ids", torch.int64, (order - 1,), per="sequence")
    if is_recurrent:
        yield _recurrent_fields(layer, index)
    if layer.attention is not None and layer.attention.tails:
        dtype = torch.float32 if layer.attention.tokens_per_row else layer.dtype
        yield tuple(Field(name, dtype, shape, per="sequence") for name, shape in layer.attention.tails.items())


def _recurrent_fields(layer: StateLayer, index: int) -> tuple[Field, ...]:
    for key, mechanism in _MECHANISMS.items():
        if layer.config.option(key) is not None:
            return tuple(mechanism(layer))
    for key, within in _WITHIN_ATTENTION.items():
        if layer.attention is not None and layer.config.option(key) is not None:
            return tuple(within(layer, layer.attention))
    raise UnsupportedError(
        f"Layer {index} keeps recurrent state, but the config does not say of what kind, so it would go uncounted. "
        "Write this model's CacheSpec and states by hand."
    )
