"""Tiny random models in SGLang, and transformers as their oracle.

Importing SGLang takes many times as long as running such a model, so its processes are forked from this one. They
also inherit whatever a test has patched.
"""

import collections
import gc
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import sglang
import sglang.srt.entrypoints.engine
import torch
import transformers
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.plugins import load_plugins

import hal.sglang._backend  # noqa: F401
from hal_backends.cpu import CpuBackend
from hal_backends.cpu._kernel import NativeKernel

VOCABULARY, NEW_TOKENS = 256, 8
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
GEMMA = WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "hidden_act": "gelu_pytorch_tanh"}
GEMMA |= {"tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1.0, "original_max_position_embeddings": 256}
MLA = {
    "kv_lora_rank": 32,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "rope_parameters": YARN,  # on a CPU, SGLang has no other for this model
}
OPTIONS = {
    "attention_backend": "kv_hal",
    "device": "cpu",
    "dtype": "float32",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "skip_tokenizer_init": True,
    "mem_fraction_static": 0.5,
    "max_total_tokens": 1024,
    "max_running_requests": 8,
    "chunked_prefill_size": 32,
    "host": "127.0.0.1",
}
FORK = multiprocessing.get_context("fork")

load_plugins()
ModelRegistry.get_supported_archs()  # imports every model, which each worker would otherwise do


def save_tiny(folder, family, kind=transformers.AutoModelForCausalLM, seed=0, **config):
    torch.manual_seed(seed)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **TINY | config), attn_implementation="eager")
    if model.config.tie_word_embeddings:  # or the model only repeats its last token
        model.get_input_embeddings().weight.data *= 0.1
    weights = model.state_dict()
    if family == "llama4_text":  # SGLang's text model rotates the halves of a head, and transformers' its pairs
        for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight"))]:
            weights[name] = weights[name].unflatten(0, (-1, config["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
    model.save_pretrained(folder, state_dict=weights)
    return model.eval()


def random_prompts(*lengths):
    draw = torch.Generator().manual_seed(len(lengths))
    return [torch.randint(3, VOCABULARY, (length,), generator=draw).tolist() for length in lengths]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def options_for(folder, **options):
    return OPTIONS | {"model_path": str(folder), "dist_init_addr": f"127.0.0.1:{free_port()}"} | options


def in_engine(folder, job, **options):
    """Gives `job(engine)`. An engine that fails kills the process that started it, which raises BrokenProcessPool."""
    with ProcessPoolExecutor(1, FORK, _keep, (job,)) as process:
        return process.submit(_run, options_for(folder, **options)).result()


def _keep(job):
    _run.job = job


def _run(options):
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    gc.collect = lambda *_: 0  # SGLang collects several times as it starts, for most of a second each
    with sglang.Engine(**options) as engine:
        return _run.job(engine)


def generate(engine, prompts, new_tokens=NEW_TOKENS):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    replies = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
    return list(zip(prompts, replies, strict=True))


def chunks_and_a_hit(engine):
    """Prompts are cut into chunks and batched, and then the last one resumes from the first one's prefix."""
    prompts = random_prompts(70, 5, 41, 17, 1)
    return generate(engine, prompts) + generate(engine, [prompts[0] + prompts[1]])


@torch.no_grad()
def assert_follows(model, results, tolerance=2e-4, cache=lambda: None):
    """Each reply has the model's greedy tokens, with the model's log-probabilities."""
    for prompt, reply in results:
        tokens = reply["output_ids"]
        logits = model(torch.tensor([prompt + tokens[:-1]]), past_key_values=cache()).logits
        expected = logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
        assert tokens == expected.indices.tolist()
        found = torch.tensor([logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(found, expected.values, atol=tolerance, rtol=0)


class Calls:
    """Counts the cpu backend's stores and attentions, in this process and those forked from it."""

    def __init__(self, monkeypatch):
        self._counts = {"store": FORK.Value("i"), "attend": FORK.Value("i")}
        monkeypatch.setattr(CpuBackend, "store", self._counting(CpuBackend.store, self._counts["store"]))
        monkeypatch.setattr(NativeKernel, "run", self._counting(NativeKernel.run, self._counts["attend"]))

    @staticmethod
    def _counting(method, count):
        def counted(*arguments):
            count.value += 1
            return method(*arguments)

        return counted

    def __call__(self):
        return +collections.Counter({name: count.value for name, count in self._counts.items()})
