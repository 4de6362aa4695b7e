import torch
import transformers
from sglang.srt.managers.io_struct import EmbeddingReqInput

from tests.sglang.official.engines import WINDOWS, Calls, in_engine, random_prompts, save_tiny

WHOLE_PROMPTS = {"is_embedding": True, "disable_radix_cache": True, "chunked_prefill_size": -1}


@torch.no_grad()
def test_a_window_on_both_sides(tmp_path, monkeypatch):
    config = WINDOWS | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 16}
    save_tiny(tmp_path, "gemma3_text", transformers.AutoModel, **config)
    # Its config halves the window whenever it is made, so the oracle must be read from the same file.
    model = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    prompts, calls = random_prompts(70, 5), Calls(monkeypatch)

    def embed(engine):  # `encode` takes only text
        replies = engine.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=prompts), None)
        return engine.loop.run_until_complete(anext(replies))

    replies = in_engine(tmp_path, embed, **WHOLE_PROMPTS)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0].mean(0), dim=0)
        torch.testing.assert_close(torch.tensor(reply["embedding"]), expected, atol=2e-5, rtol=0)
    assert calls()["attend"]
