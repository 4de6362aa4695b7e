import copy
import functools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import transformers

import hal
from hal.models import read_model
from hal.models._families import KNOWN
from tests.models.configs import CONFIGS, LLAMA, SIZES
from tests.models.test_families import LAYERS, NEEDS


@pytest.mark.parametrize("name", CONFIGS)
def test_published_models_have_their_known_sizes(name):
    assert read_model(CONFIGS[name]).bytes_per_token == SIZES[name]


def test_every_kind_of_source(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *at: {("org/name", "config.json"): tmp_path / at[1]}[at]
    )
    monkeypatch.setattr(
        "huggingface_hub.get_hf_file_metadata",
        lambda url: SimpleNamespace(size=9 << 20 if "org/huge" in url else None),
    )
    sources = tmp_path, str(tmp_path / "config.json"), transformers.LlamaConfig(**LLAMA), "org/name"
    assert [read_model(source).layers for source in sources] == [read_model(LLAMA).layers] * 4
    with pytest.raises(hal.HalError, match="hub gave no config"):
        read_model("org/other")
    with pytest.raises(hal.HalError, match="larger than 8 MiB"):
        read_model("org/huge")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(encoding, tmp_path):
    nulls = {"head_dim": None, "sliding_window": None, "rope_scaling": None, "rms_norm_eps": None}
    text = json.dumps(LLAMA | nulls | {"_name_or_path": "café", "hidden_size": 4096.0}, indent=1, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_model(tmp_path).bytes_per_token == 131_072


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "unheard_of"])
def test_null_kv_heads_mean_one_for_each_query_head(family):
    model = read_model(LLAMA | {"model_type": family, "num_key_value_heads": None, "num_attention_heads": 16})
    assert model.layers[0].cache.num_kv_heads == 16


@pytest.mark.parametrize("family", ["llama", None])
def test_head_dim_is_not_taken_as_hidden_over_heads(family):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "head_dim": 32}
    assert read_model(sizes | {"model_type": family}).layers[0].cache.head_dim == 32


@pytest.mark.parametrize("family", ["qwen2", "mistral", "unheard_of"])
def test_a_window_that_is_switched_off(family):
    config = LLAMA | {"model_type": family, "sliding_window": 4096, "max_window_layers": 0}
    for on in (False, True):
        windows = {layer.attention.window for layer in read_model(config | {"use_sliding_window": on}).layers}
        assert windows == {4096 if on else None}


def test_ranks_split_or_replicate_heads():
    layer = read_model(LLAMA, tp_size=16, tp_rank=5).layers[0]
    assert (layer.cache.num_kv_heads, layer.attention.num_heads, layer.shard.heads) == (1, 2, range(2, 3))
    assert read_model(LLAMA, tp_size=4, per_head=True).bytes_per_token == 32_768
    assert read_model(CONFIGS["deepseek-v3"], tp_size=8, tp_rank=7).bytes_per_token == 70_272


def test_what_has_no_keys_or_is_assumed_is_named():
    hybrid = read_model(CONFIGS["qwen3-next-80b"])
    assert [layer.index for layer in hybrid.layers] == list(range(3, 48, 4))
    assert "linear attention or convolution) is kept for each sequence, in layers 0-2, 4-6" in hybrid.notes[-1]
    assert "lacks num_hidden_layers, num_attention_heads, hidden_size" in read_model({"model_type": "llama"}).notes[0]


def test_attention_that_a_spec_cannot_say_is_sized_but_not_served():
    model = read_model(LLAMA | {"model_type": "doge"})
    assert model.bytes_per_token == 131_072
    with pytest.raises(hal.UnsupportedError, match="depends on the values"):
        hal.KVCache(model.specs, "1g")


def test_compressed_rows_and_pooled_index_keys_take_their_own_room():
    ratios = [0, 0, *[4, 128] * 20, 4, 0]  # the last is a draft layer's
    flash = read_model({"model_type": "deepseek_v4", "compress_ratios": ratios, "qk_rope_head_dim": 64}, tp_size=8)
    assert flash.bytes_per_token - 43 * 512 * 2 == 2 * (21 * (512 + 128) // 4 + 20 * 512 // 128) == 6880
    assert flash.state_bytes_per_sequence == 4 * (21 * 8 * (2048 + 512) + 20 * 128 * 1024)
    assert not any("does not read" in note for note in flash.notes)
    shorter, longer = (hal.KVCache.memory_for(flash.specs, [n], 1, states=flash.states) for n in (2**16, 2**17))
    assert longer - shorter == 6880 * 2**16
    assert read_model({"model_type": "qwen4"}, dtype="fp8").bytes_per_token == 10 * (2 * 2 * 256 + 256 * 2 // 4)
    assert read_model({"model_type": "glm5_next"}).bytes_per_token == 11 * 2 * (512 + 128 // 16)


def test_chunks_and_indexers_are_described():
    chunks = [attention.chunk for _, attention in read_model(CONFIGS["llama-4-scout"]).specs]
    assert chunks == [8192, 8192, 8192, None] * 12
    sparse = read_model(CONFIGS["deepseek-v3.2"], dtype="float8_e4m3fn", tp_size=8)
    assert {attention.top_k for _, attention in sparse.specs} == {2048}
    assert (len(sparse.token_fields), sparse.bytes_per_token) == (61, 61 * (576 + 128 * 2))


def test_state_is_split_over_ranks_where_its_heads_are():
    conv, recurrent = read_model(CONFIGS["nemotron-3-nano"], tp_size=2).states[0]
    assert (conv.shape, conv.shards) == ((3072, 4), (2048, 512, 512))
    assert (recurrent.shape, recurrent.shards) == ((32, 64, 128), (32,))
    conv, _ = read_model(CONFIGS["nemotron-3-nano"], tp_size=16).states[0]  # two ranks hold each of 8 groups
    assert (conv.shape, conv.shards) == ((256 + 128 + 128, 4), None)


SIZES_13B = {"num_hidden_layers": 40, "hidden_size": 5120, "num_attention_heads": 40, "num_key_value_heads": 40}


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl"])
def test_a_multimodal_config_with_its_sizes_at_the_top(family):
    assert read_model({"model_type": family, "head_dim": 128, **SIZES_13B}).bytes_per_token == 40 * 40 * 256 * 2


def test_a_multimodal_config_with_its_sizes_in_a_section_of_another_name():
    assert read_model({"model_type": "llava", "llm_config": SIZES_13B}).bytes_per_token == 40 * 40 * 256 * 2


WRAPPERS = {"step3p7": "step3p5", "gemma3": "gemma3_text", "aya_vision": "cohere2", "qwen2_5_omni": "qwen2_5_omni_text"}


@pytest.mark.parametrize(("family", "decoder"), WRAPPERS.items())
def test_a_multimodal_config_keeps_its_windows_when_its_sizes_are_the_defaults(family, decoder):
    count = transformers.CONFIG_MAPPING[decoder]().num_hidden_layers
    kinds = ["sliding_attention" if index % 4 else "full_attention" for index in range(count)]
    keys = {"num_hidden_layers": count, "use_sliding_window": True, "sliding_window": 77, "layer_types": kinds}
    for placed in (keys, {"text_config": keys}, {"llm_config": keys}, {"text_config": {}} | keys):
        windows = [layer.attention.window for layer in read_model({"model_type": family} | placed).layers]
        assert windows == [77 if index % 4 else None for index in range(count)]


@pytest.mark.parametrize("family", ["llava", "made_up"])
@pytest.mark.parametrize(
    ("top", "inner", "noted"),
    [
        ({"sliding_window": 512}, None, True),
        ({"sliding_window": 512}, 256, True),
        ({"sliding_window": 512}, 512, False),
        ({"sliding_window": None, "image_head_dim": 7}, 256, False),
    ],
)
def test_the_text_config_overrules_a_window_beside_it_with_a_note(family, top, inner, noted):
    text_config = LLAMA | {"model_type": "mistral", "sliding_window": inner}
    model = read_model({"model_type": family, "text_config": text_config} | top)
    assert model.layers[0].attention.window == inner
    assert sum("sets sliding_window at its top" in note for note in model.notes) == noted


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3", "sliding_window", 512),
        ("gemma3", "sliding_window_pattern", 2),
        ("gemma3", "query_pre_attn_scalar", 7),
        ("qwen3_5", "linear_conv_kernel_dim", 9),
    ],
)
def test_a_key_beside_the_text_config_that_would_change_a_layer_is_refused(family, key, value):
    config = {"model_type": family, "text_config": {"num_hidden_layers": 8}, "before": 1}
    assert read_model(config).layers
    with pytest.raises(hal.HalError, match=f"sets {key} at its top"):
        read_model(config | {key: value, "after": 1})


def test_a_multimodal_familys_own_keys_are_not_the_decoders():
    config = transformers.AutoConfig.for_model("musicflamingo")
    assert config.head_dim != read_model(config).layers[0].cache.head_dim
    assert read_model(config).layers == read_model(config.text_config).layers


def test_an_indexer_that_keeps_float32_keys():
    fields = read_model({"model_type": "dots3_note_text"}, dtype="bfloat16").token_fields.values()
    assert {field.nbytes // field.shape[0] for (field,) in fields} == {4}


def test_a_key_that_the_family_does_not_read_is_noted():
    model = read_model(LLAMA | {"model_type": "llava", "sliding_window": 512})
    assert model.layers[0].attention.window is None
    assert any("sliding_window, which a llama model does not read" in note for note in model.notes)


@pytest.mark.parametrize(
    ("rope", "most"),
    [
        (None, 4096),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}, 4096),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}, None),
        ({"rope_type": "dynamic", "factor": 2}, None),
    ],
)
def test_the_models_own_limit_is_given_unless_rope_is_stretched_past_it(rope, most):
    assert read_model(LLAMA | {"max_position_embeddings": 4096, "rope_scaling": rope}).max_context == most


def test_a_folder_that_transformers_saved(tmp_path):
    config = transformers.AutoConfig.for_model("nemotron_h")
    config.save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert read_model(tmp_path) == read_model(config)


QUICK = ("llama", "falcon_h1", "gemma3_text", "deepseek_v32", "gpt_neo")


@pytest.mark.parametrize(
    "family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.full) for x in sorted(KNOWN)]
)
def test_whole_numbers_may_be_written_either_way(family):
    config = transformers.CONFIG_MAPPING[family](**copy.deepcopy({"num_hidden_layers": LAYERS} | NEEDS.get(family, {})))
    text = json.dumps(config.to_dict())
    as_floats = json.loads(text, parse_int=float)
    as_integers = json.loads(text, parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
    assert read_model(as_floats) == read_model(as_integers) == read_model(config)


@pytest.mark.parametrize(
    ("declaration", "named"),
    [
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}, "an fp8 cache"),
        ({"quantization_config": {"quantization": {"kv_cache_quant_algo": "FP8"}}}, "an fp8 cache"),
        ({"compression_config": {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}}, "an int8 cache"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "an nvfp4 cache"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 4, "type": "float", "group_size": 16}}}, "an nvfp4"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 4, "type": "float", "group_size": 32}}}, "an mxfp4"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "an fp8_ds_mla cache"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "an fp8_e5m2 cache"),
        ({"quantization_config": {"kv_cache_quant_algo": "NF4"}}, "'NF4'"),
        ({"quantization_config": {"kv_cache_scheme": None, "quant_method": "fp8"}}, None),
    ],
)
def test_a_declared_cache_format_is_named_and_not_applied(declaration, named):
    model = read_model(LLAMA | declaration | {"dtype": "bfloat16"})
    assert model.bytes_per_token == 131_072
    assert named in model.notes[0] if named else model.notes == ()


def test_families_with_attention_code_of_their_own():
    falcon_40b = {"new_decoder_architecture": True, "num_kv_heads": 8, "num_attention_heads": 128, "hidden_size": 8192}
    assert read_model({"model_type": "falcon", "num_hidden_layers": 60} | falcon_40b).bytes_per_token == 60 * 8 * 256
    assert all(read_model({"model_type": family}).layers[0].attention.alibi for family in ("bloom", "mpt"))
    assert [layer.attention.window for layer in read_model({"model_type": "gpt_neo"}).layers[:2]] == [None, 256]


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    outer = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}, "llm_config": LLAMA}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert read_model(tmp_path).bytes_per_token == 131_072
    assert not (tmp_path / "ran").exists()


def test_an_old_key_beside_the_text_config_prints_no_deprecation(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedConfig, "torch_dtype", property(pytest.fail))
    config = {"model_type": "gemma3", "torch_dtype": "float16", "text_config": {"num_hidden_layers": 6}}
    assert read_model(config).layers[0].cache.dtype == "float16"


def test_without_transformers_only_self_contained_files_are_read():
    script = (
        "import sys; sys.modules['transformers'] = None; from hal.models import read_model;"
        f"print(read_model({LLAMA}).bytes_per_token); read_model({CONFIGS['gemma-3-27b']})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "131072\n"
    assert "pip install 'transformers>=" in done.stderr.splitlines()[-1]


UNKNOWN = LLAMA | {"model_type": "unheard_of"}


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        ({}, {}, "lacks num_hidden_layers"),
        ({"n_layer": 2, "n_head": 2}, {}, "lacks hidden_size"),
        (LLAMA | {"num_hidden_layers": None}, {}, "num_hidden_layers is null"),
        (LLAMA | {"num_hidden_layers": "32"}, {}, "num_hidden_layers"),
        (LLAMA | {"num_hidden_layers": 0}, {}, "num_hidden_layers"),
        (LLAMA | {"num_attention_heads": 0}, {}, "num_attention_heads"),
        (LLAMA | {"num_key_value_heads": 5}, {}, "no multiple"),
        (LLAMA | {"head_dim": 10**12}, {}, "head_dim"),
        (LLAMA | {"model_type": ["llama"]}, {}, "model_type"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**12}}, {}, "which no model has"),
        ({"model_type": "gpt_neo", "attention_types": [[["local"], 10**12]]}, {}, "which no model has"),
        ({"model_type": "gpt_neo", "attention_types": [[["local"] * 4096, 4096]] * 9}, {}, "4,096 layers"),
        (CONFIGS["deepseek-v3.2"] | {"first_k_dense_replace": -(10**12)}, {}, "which no model has"),
        ({"model_type": "efficientloftr", "stage_num_blocks": [10**12]}, {}, "which no model has"),
        (LLAMA | {"vocab_size": 10**5000}, {}, "which no model has"),
        (LLAMA | {"layer_types": ["full_attention"] * 10**4}, {}, "8,192 items"),
        (LLAMA | dict.fromkeys(map(str, range(10**4))), {}, "8,192 keys"),
        (LLAMA | {"x": functools.reduce(lambda inner, _: [inner] * 9, range(20), 0)}, {}, "131,072 values"),
        (LLAMA | {"x" * 300: 1}, {}, "256 characters"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M" * 10**5}, {}, "65,536 characters"),
        (LLAMA | {"text_config": {"hidden_size": 8}}, {}, "has no text_config"),
        (LLAMA, {"tp_size": 3}, "tp_size 3"),
        (LLAMA, {"tp_size": 64}, "tp_size 64"),
        (LLAMA, {"tp_rank": 1}, "tp_rank"),
        (LLAMA, {"dtype": "int64"}, "cannot be int64"),
        (LLAMA, {"value_dtype": "int64"}, "cannot be int64"),
        (LLAMA, {"rotate": 1}, "rotate must be True or False"),
        ({"model_type": "deepseek_v4", "compress_rates": {}}, {}, "compress_rates"),
        ({"model_type": "bert"}, {}, "is an encoder"),
        ({"model_type": "llava", "num_hidden_layers": 40, "text_config": {"vocab_size": 9}}, {}, "at its top"),
        (CONFIGS["qwen3-next-80b"] | {"linear_num_key_heads": 6}, {"tp_size": 4}, "6 heads of recurrent state"),
        (CONFIGS["nemotron-3-nano"] | {"ssm_state_size": 2**20}, {}, "the most is 16 GiB"),
        (UNKNOWN | {"layer_types": ["mamba"] * 32}, {}, "does not say of what kind"),
        (UNKNOWN | {"block_configs": [{"attention": {"window_length": 9}}] * 32}, {}, "window_length"),
        (UNKNOWN | {"block_configs": [5] * 32}, {}, "block_configs"),
        ({"model_type": "t5"}, {}, "cross-attention"),
        ({"model_type": "gpt2", "add_cross_attention": True}, {}, "cross-attention"),
        ({"model_type": "trocr"}, {}, "not been verified"),
        (CONFIGS["deepseek-v3"] | {"index_head_dim": 128}, {}, "index_head_dim"),
        (UNKNOWN | {"index_head_dim": 128}, {}, "index_head_dim"),
        (UNKNOWN | {"total_ut_steps": 4}, {}, "total_ut_steps"),
        (UNKNOWN | {"layer_types": ["wavelet"] * 32}, {}, "wavelet"),
        (UNKNOWN | {"layer_types": ["full_attention"]}, {}, "each of the 32"),
        (UNKNOWN | {"n_layer": 4}, {}, "disagrees"),
        (7, {}, "a path"),
    ],
)
def test_refusals_name_the_cause(config, options, named):
    with pytest.raises(hal.HalError, match=named):
        read_model(config, **options)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "empty"),
        ('{"name": "café"}', "Save it as UTF-8"),
        ('{"a": 1,\n}', "line 2"),
        ("[1]", "JSON list"),
        ("[" * 10**6, "too deeply"),
        ('{"a":' * 99 + "1" + "}" * 99, "too deeply"),
        (" " * (9 << 20), "larger than"),
    ],
    ids=range(7),
)
def test_broken_files(content, named, tmp_path):
    (tmp_path / "config.json").write_bytes(content.encode("cp1252"))
    with pytest.raises(hal.HalError, match=named):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "noted"),
    [
        ("llama", None),
        ("mistral", "num_key_value_heads, sliding_window"),
        ("gemma", "num_key_value_heads, head_dim"),
        ("deepseek_v3", "kv_lora_rank"),
    ],
)
def test_a_size_that_comes_from_the_family_is_noted(family, noted):
    sizes = {"num_hidden_layers": 2, "hidden_size": 4096, "num_attention_heads": 32}
    notes = read_model({"model_type": family, **sizes}, dtype="bfloat16").notes
    assert noted in notes[0] if noted else notes == ()
