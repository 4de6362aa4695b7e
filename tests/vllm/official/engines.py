"""Tiny random models in vLLM, and transformers as their oracle."""

import contextlib

import torch
import transformers
import vllm
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from hal.vllm._fit import KNOWN

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MLA = {
    "kv_lora_rank": 32,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "num_key_value_heads": 4,
    "head_dim": None,
    "first_k_dense_replace": 2,
}
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},  # the official wheel has them only for CUDA
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**24,
    "block_size": 16,
    "max_model_len": 128,
    "max_num_seqs": 4,
}
NEW_TOKENS = 8
STAGING = 512 * 2 * 2 * 64 * 4  # 512 tokens of the tiny Llama


def save_tiny(folder, family, kind=transformers.AutoModelForCausalLM, **config):
    """Saves a model whose words are w0, w1 and so on, and returns it."""
    torch.manual_seed(0)
    sizes = {name: value for name, value in (SIZES | config).items() if value is not None}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes), attn_implementation="eager").eval()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(SIZES["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, SIZES["vocab_size"], (length,), generator=generator).tolist() for length in lengths]


@contextlib.contextmanager
def started(model, **options):
    llm = vllm.LLM(str(model), **OPTIONS | options)
    try:
        assert isinstance(runner_of(llm), GPUModelRunner) or vllm.__version__ == KNOWN[0]
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner


def generate(llm, prompts, **options):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    return llm.generate(prompts, sampling, use_tqdm=False, **options)


@torch.no_grad()
def assert_follows(model, result, tolerance=2e-4, **inputs):
    """The result's tokens are the model's greedy ones, with the model's log-probabilities."""
    [reply] = result.outputs
    tokens = torch.tensor([[*result.prompt_token_ids, *reply.token_ids[:-1]]])
    inputs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"] = tokens
    expected = model(**inputs).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
    assert list(reply.token_ids) == expected.indices.tolist()
    found = [step[token].logprob for step, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    torch.testing.assert_close(torch.tensor(found), expected.values, atol=tolerance, rtol=0)


def transfer(folder, role="kv_both", extra=None):
    return {
        "kv_connector": "PrefixStoreConnector",
        "kv_connector_module_path": "hal.vllm.connector",
        "kv_role": role,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"prefix_store": folder / "store", "staging_memory": STAGING} | (extra or {}),
    }


def connected(folder, role="kv_both", extra=None, **options):
    return started(folder, kv_transfer_config=KVTransferConfig(**transfer(folder, role, extra)), **options)


def flush():
    get_kv_transfer_group()._store.flush()


def hits(llm, model, *prompts, **options):
    """How many tokens of each prompt came from the connector, after checking the replies."""
    llm.reset_prefix_cache()
    results = generate(llm, list(prompts), **options)
    for result in results:
        assert_follows(model, result, tolerance=1e-3)
    return [result.num_cached_tokens for result in results]


def records(folder):
    return set(folder.glob("store/*/records/*/*"))
