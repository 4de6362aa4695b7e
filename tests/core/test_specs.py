import dataclasses

import numpy as np
import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=32, block_size=4, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "spec",
    [
        SPEC,
        hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="int4", value_head_dim=16, layout=" hnd", scales="layer"),
        hal.CacheSpec(num_kv_heads=2, head_dim=8, dtype="int8", per_head=True),
        hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype="float8_e4m3fn"),
        hal.AttentionSpec(num_heads=4, scale=0.1, window=3, softcap=30, sinks=True, alibi=True, dtype=torch.half),
        hal.AttentionSpec(num_heads=4, chunk=8, key_ranges=True, mask=True, top_k=2),
    ],
)  # fmt: skip
def test_specs_are_frozen_and_round_trip_through_json(spec):
    assert type(spec).from_json(spec.to_json()) == spec
    assert len({spec, dataclasses.replace(spec)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.dtype = "float32"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_heads": 0}, "num_kv_heads"),
        ({"head_dim": 8.0}, "head_dim must be an integer"),
        ({"block_size": True}, "block_size"),
        ({"dtype": "bfloat"}, "Unknown dtype"),
        ({"layout": "DHN"}, "no layout"),
        ({"scales": "token"}, "has no scales"),
        ({"dtype": "int4", "head_dim": 7}, "must be even"),
        ({"latent_dim": 16}, "one KV head"),
    ],
)
def test_a_wrong_cache_spec_names_its_field(change, message):
    with pytest.raises(hal.HalError, match=message):
        dataclasses.replace(SPEC, **change)


@pytest.mark.parametrize(
    "change",
    [{"window": 0}, {"window": 4, "causal": False}, {"softcap": 0}, {"softcap": 1e38}, {"scale": float("nan")}],
)
def test_a_wrong_attention_spec_names_its_field(change):
    with pytest.raises(hal.HalError, match=next(iter(change))):
        hal.AttentionSpec(num_heads=4, **change)


@pytest.mark.parametrize("text", ["", "[]", '{"num_heads": 4, "rope": 1}', "[" * 100_000])
def test_other_json_is_refused(text):
    with pytest.raises(hal.HalError, match="not a AttentionSpec"):
        hal.AttentionSpec.from_json(text)


def test_json_from_a_release_with_fewer_fields_opens():
    cache = '{"num_kv_heads": 2, "head_dim": 32, "block_size": 4, "dtype": "bfloat16", "layout": null, "scales": null}'
    attention = '{"num_heads": 8, "scale": 0.5, "causal": true, "window": 9, "softcap": null, "dtype": null}'
    assert hal.CacheSpec.from_json(cache) == SPEC
    assert hal.AttentionSpec.from_json(attention) == hal.AttentionSpec(num_heads=8, scale=0.5, window=9)


def test_numpy_numbers_become_plain_ones():
    spec = hal.AttentionSpec(num_heads=np.int64(4), scale=np.float32(0.5), softcap=np.int32(30), top_k=np.uint8(2))
    assert spec.to_json() == hal.AttentionSpec(num_heads=4, scale=0.5, softcap=30.0, top_k=2).to_json()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk": 0}, "chunk must be from 1 to 2147483647, not 0"),
        ({"top_k": 2**31}, "top_k must be from 1 to"),
        ({"top_k": 10**5000}, "top_k must be from 1 to"),
        ({"top_k": True}, "top_k must be an integer, not True"),
        ({"mask": 1}, "mask must be True or False"),
        ({"key_ranges": torch.ones(3, 2)}, "key_ranges must be True or False"),
        ({"scale": 10**400}, "scale must be a finite float32 number"),
        ({"scale": "0.1"}, "scale must be a finite float32 number"),
        ({"softcap": -1}, "softcap must be a positive float32 number"),
        ({"chunk": 4, "causal": False}, "chunk needs causal=True"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_option_is_told_what_it_must_be(change, message):
    with pytest.raises(hal.HalError, match=message):
        hal.AttentionSpec(num_heads=4, **change)


def test_shapes_need_no_device_and_no_memory():
    backend = hal.get_backend("rocm", require_device=False, arch="gfx942")
    assert backend.get_kv_cache_shape(dataclasses.replace(SPEC, layout="HND"), 2**40) == ((2**40, 2, 4, 32),) * 2
    mla = hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype="bfloat16", layout="NHD")
    assert backend.get_kv_cache_shape(mla, 3) == ((3, 16, 1, 576), ())


def test_the_layout_is_the_specs_then_the_processs_then_the_environments(monkeypatch):
    backend = hal.get_backend("cpu")

    def layout(spec=SPEC):
        return backend.allocate(spec, 1).spec.layout

    assert (hal.get_kv_cache_layout(), layout()) == (None, "HND")
    monkeypatch.setenv("HAL_KV_CACHE_LAYOUT", " nhd ")
    assert layout() == "NHD"
    hal.set_kv_cache_layout("HND")
    assert layout() == "HND"
    assert layout(dataclasses.replace(SPEC, layout="NHD")) == "NHD"
    hal.set_kv_cache_layout(None)
    monkeypatch.setenv("HAL_KV_CACHE_LAYOUT", "rows")
    with pytest.raises(hal.HalError, match="HAL_KV_CACHE_LAYOUT is 'rows'"):
        layout()


@pytest.mark.parametrize(
    ("alias", "name"),
    [("fp8", "float8_e4m3fn"), (" FP8_E4M3", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2"), ("bf16", "bfloat16")],
)
def test_a_dtype_has_the_aliases_of_the_command_line(alias, name):
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=16, dtype=alias)
    assert spec == hal.CacheSpec(num_kv_heads=2, head_dim=16, dtype=name)
    assert hal.CacheSpec(num_kv_heads=2, head_dim=16, dtype="int8", value_dtype=alias).value_dtype == name
