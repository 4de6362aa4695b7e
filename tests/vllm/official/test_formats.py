"""Quantised caches beyond plain fp8, against `hal plan`, and transformers over a cache that rounds in the same way."""

import json
import types
from unittest import mock

import pytest
import torch
import transformers
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

import hal
from hal._cli import main
from hal.vllm._cache import BorrowedCache
from hal.vllm._formats import in_format, row_parts
from hal.vllm._releases import RELEASE
from tests.vllm.official.engines import (
    MLA,
    OPTIONS,
    assert_follows,
    connected,
    generate,
    random_prompts,
    save_tiny,
    started,
)
from tests.vllm.official.test_fp8 import add_scales

pytestmark = pytest.mark.usefixtures("calls")

NAMES = {
    "int8_per_token_head": {"dtype": "int8"},
    "fp8_per_token_head": {"dtype": "fp8", "scales": "token"},
    "kv_hal_int8": {"dtype": "int8"},
    "kv_hal_int8_int4": {"dtype": "int8", "value_dtype": "int4"},
    "kv_hal_int4": {"dtype": "int4"},
    "kv_hal_nvfp4": {"dtype": "nvfp4"},
    "kv_hal_mxfp4": {"dtype": "mxfp4"},
}
NAMES |= {f"{name}_rotated": options | {"rotate": True} for name, options in NAMES.items() if "kv_hal" in name}
WINDOW = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
NEEDS_HOOK = pytest.mark.skipif(RELEASE < (0, 33), reason="it takes no names from a plugin")
# A number that lies between two codes may round either way here and in transformers.
TOLERANCE = 5e-3


def rounded(spec, key, value=None):
    """key, value: [tokens, heads, dim]."""
    backend, slots = hal.get_backend("reference"), range(len(key))
    layer = backend.allocate(spec, len(key))
    backend.write(layer, key, value, slots)
    return backend.read(layer, slots)


class RoundingCache(transformers.DynamicCache):
    def __init__(self, latent=False, config=None, **options):
        super().__init__(config=config)
        self.latent, self.options = latent, options

    def update(self, key, value, *rest):
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if self.latent:  # transformers keeps the latent as its key, and the rotary part as its value
            widths = key.shape[-1], value.shape[-1]
            spec = hal.CacheSpec.mla(latent_dim=widths[0], rope_dim=widths[1], **self.options)
            rows = rounded(spec, torch.cat((key, value), -1))[0].split(widths, -1)
        else:
            rows = rounded(hal.CacheSpec(num_kv_heads=key.shape[1], head_dim=key.shape[2], **self.options), key, value)
        return super().update(*(each.transpose(0, 1)[None] for each in rows), *rest)


def assert_holds_what_is_planned(llm, folder, capsys, **options):
    flags = [f"--{name.replace('_', '-')}" + f"={value}" * (name != "rotate") for name, value in options.items()]
    capsys.readouterr()
    with mock.patch.dict(transformers.CONFIG_MAPPING._extra_content, clear=True):  # vLLM puts its own classes there
        main(["plan", str(folder), "--json", "--memory", str(OPTIONS["kv_cache_memory_bytes"]), *flags])
    plan = json.loads(capsys.readouterr().out)
    config = llm.llm_engine.vllm_config.cache_config
    # vLLM counts the blocks of each kind of layer apart.
    kinds = len(set(json.loads((folder / "config.json").read_text()).get("layer_types") or [None]))
    assert config.num_gpu_blocks // kinds == plan["num_blocks"]


@pytest.mark.parametrize(
    ("name", "family", "config"),
    [
        pytest.param("int8_per_token_head", "gemma2", WINDOW, marks=pytest.mark.every_release),
        pytest.param("kv_hal_int4_rotated", "gemma2", WINDOW, marks=[pytest.mark.every_release, NEEDS_HOOK]),
        pytest.param("kv_hal_int4_rotated", "deepseek_v2", MLA, marks=NEEDS_HOOK),
    ],
)
def test_results_and_capacity(tmp_path, capsys, name, family, config):
    model = save_tiny(tmp_path, family, **config)
    with started(tmp_path, kv_cache_dtype=name, max_num_batched_tokens=32) as llm:
        assert_holds_what_is_planned(llm, tmp_path, capsys, **NAMES[name])
        for result in generate(llm, random_prompts(41, 3)):
            assert_follows(model, result, TOLERANCE, past_key_values=RoundingCache(config is MLA, **NAMES[name]))


@NEEDS_HOOK
def test_the_connector_tells_formats_apart(tmp_path, capsys):
    """The first two have rows of the same size. The checkpoint's scales are for fp8, and must not count."""
    model, prompts = save_tiny(tmp_path, "llama"), random_prompts(40)
    add_scales(tmp_path, "tensor", [0.3], [0.7])
    for name, hit in (("kv_hal_int8_int4_rotated", 0), ("kv_hal_int8_int4", 0), ("kv_hal_int8_int4_rotated", 32)):
        with connected(tmp_path, kv_cache_dtype=name) as llm:
            assert_holds_what_is_planned(llm, tmp_path, capsys, **NAMES[name])
            [result] = generate(llm, prompts)
        assert result.num_cached_tokens == hit
        assert_follows(model, result, TOLERANCE, past_key_values=RoundingCache(**NAMES[name]))


def filled(name):
    """vLLM's tensor for one layer, once random rows have been written to its first slots."""
    spec = in_format(hal.CacheSpec(num_kv_heads=2, head_dim=32, dtype="float32"), name)
    cache = BorrowedCache("a layer", spec, VllmConfig(), torch.tensor(0.3), torch.tensor(0.7))
    memory = torch.zeros(3, 2, 16, sum(size for _, size in row_parts(spec).values()), dtype=torch.uint8)
    rows = torch.randn(2, 20, 2, 32, generator=torch.Generator().manual_seed(0))
    cache.write(memory, *rows, torch.arange(20), 20)
    return cache, memory, rows


@NEEDS_HOOK
@pytest.mark.parametrize("name", NAMES)
def test_each_name_has_its_format(name):
    EngineArgs()  # loads the plugins
    cache, memory, rows = filled(name)
    spec, backend = hal.CacheSpec(num_kv_heads=2, head_dim=32, **NAMES[name]), hal.get_backend("cpu")
    torch.testing.assert_close(backend.read(cache.over(memory), range(20)), rounded(spec, *rows))
    assert memory.nbytes == sum(each.nbytes for each in backend.allocate(spec, 3).block_tensors().values())


@pytest.mark.every_release
@pytest.mark.parametrize(("name", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_vllms_own_backend_finds_the_rows_and_scales(name, dtype):
    _, written, rows = filled(f"{name}_per_token_head")
    memory = torch.zeros_like(written)
    theirs = types.SimpleNamespace(_k_scale_cache=None, _set_kv_ptr_range=False)
    TritonAttentionImpl._ensure_scale_caches(theirs, memory)  # which may reset the scales
    memory.copy_(written)
    halves = memory.view(dtype).transpose(1, 2).chunk(2, -1)
    found = [
        x[..., :32].float() * s[..., None]
        for x, s in zip(halves, (theirs._k_scale_cache, theirs._v_scale_cache), strict=True)
    ]
    torch.testing.assert_close(torch.stack(found).flatten(1, 2)[:, :20], rows, atol=0.02, rtol=1 / 16)


@NEEDS_HOOK
def test_a_format_that_does_not_fit_is_refused():
    EngineArgs()
    for spec, name, reason in (
        (hal.CacheSpec.mla(latent_dim=32, rope_dim=8, dtype="float32"), "kv_hal_int8_int4", "no values of its own"),
        (hal.CacheSpec(num_kv_heads=1, head_dim=40, dtype="float32"), "kv_hal_mxfp4", "multiples of 32"),
        (hal.CacheSpec(num_kv_heads=1, head_dim=20, dtype="float32"), "kv_hal_int4", "aligned"),
    ):
        with pytest.raises(hal.UnsupportedError, match=f"{name}.*{reason}"):
            in_format(spec, name)


@pytest.mark.every_release
@pytest.mark.skipif(RELEASE >= (0, 33), reason="it has the hook")
def test_our_names_need_a_release_that_takes_them(tmp_path):
    save_tiny(tmp_path, "llama")
    with pytest.raises(hal.UnsupportedError, match=r"0\.33 and later"), started(tmp_path, kv_cache_dtype="kv_hal_int4"):
        pass
