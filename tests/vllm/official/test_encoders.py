import pytest
import torch
import transformers
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import MMEncoderAttention

from tests.vllm.official.engines import NEW_TOKENS, assert_follows, generate, random_prompts, save_tiny, started

POOLING = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}}


@torch.no_grad()
def assert_embeds(llm, model, prompts):
    for result in llm.embed(prompts, use_tqdm=False):
        mean = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm(), atol=2e-5, rtol=0)


def test_minilm(calls):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with started(name, runner="pooling") as llm:
        assert_embeds(llm, transformers.AutoModel.from_pretrained(name), ["A cat sat on the mat.", "Hi", "ab " * 50])
    assert calls()["attend"] >= 6


@pytest.mark.every_release
def test_a_window_on_both_sides(tmp_path, calls):
    sizes = {"local_attention": 8, "head_dim": None, "cls_token_id": 1, "sep_token_id": 2}
    model = save_tiny(tmp_path, "modernbert", transformers.AutoModel, **sizes)
    with started(tmp_path, **POOLING) as llm:
        assert_embeds(llm, model, random_prompts(40, 3, 19))
    assert calls()["attend"] >= 2


def test_whisper(calls):
    name, rate = "openai/whisper-tiny", 16000
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    time = torch.arange(rate) / rate
    sounds = [torch.sin(2000 * time).numpy(), torch.sin(3000 * time**2).numpy()]
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    with started(name, kv_cache_memory_bytes=2**27, max_model_len=448) as llm:
        results = generate(llm, [{"prompt": start, "multi_modal_data": {"audio": (sound, rate)}} for sound in sounds])
    for sound, result in zip(sounds, results, strict=True):
        assert_follows(model, result, 2e-3, **extractor(sound, sampling_rate=rate, return_tensors="pt"))
    decoder_calls = 2 * model.config.decoder_layers * NEW_TOKENS
    assert calls()["attend"] >= decoder_calls + model.config.encoder_layers


def test_the_images_in_a_vision_encoder_do_not_see_each_other(calls):
    with set_current_vllm_config(VllmConfig()):
        layer = MMEncoderAttention(num_heads=4, head_size=16, scale=0.3, num_kv_heads=2)
    query, key, value = torch.randn(2, 12, 4, 16), torch.randn(2, 12, 2, 16), torch.randn(2, 12, 2, 16)
    image = torch.tensor([0] * 5 + [1] * 7)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (query, key, value)), image[:, None] == image, scale=0.3, enable_gqa=True
    )
    found = layer(query, key, value, cu_seqlens=torch.tensor([0, 5, 12], dtype=torch.int32))
    torch.testing.assert_close(found, expected.transpose(1, 2))
    assert calls()["attend"] == 1
