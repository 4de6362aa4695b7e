import pytest
import torch

import hal
import hal.hf
from tests.hf.tiny import own_tokens, prompts_of, tiny_model

# Of the tiny Llama: 2 layers, K and V, 2 heads of 16, in float32.
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


def watch_steps(model, engine, *args, **options):
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel())):
        return engine.generate(*args, **options), sizes


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("budget", [1, 3, 16, 200])
def test_preemption_keeps_the_budget_and_the_tokens(family, budget):
    model, prompts = tiny_model(family), prompts_of(5, 21, 2, 9, 30, 1)
    prompts.append([*prompts[4][:20], 7])
    right = hal.hf.generate(model, prompts, 14)
    engine = hal.hf.Engine(model, memory=48 * TOKEN_BYTES, max_batch_tokens=budget, block_size=4)
    tokens, sizes = watch_steps(model, engine, prompts, 14)
    assert tokens == right
    assert max(sizes) <= budget
    assert engine.cache.stats().used_blocks == 0
    if budget >= 16:
        assert engine.cache.stats().prompt_tokens > sum(map(len, prompts)), "nothing was preempted"


def test_a_second_call_runs_only_what_follows_the_shared_prefix(llama):
    engine, (prefix,) = hal.hf.Engine(llama), prompts_of(64)
    engine.generate([[*prefix, 5]], 2)
    tokens, sizes = watch_steps(llama, engine, [[*prefix, 9, 8]], 3)
    assert sizes == [2, 1, 1]
    assert tokens == own_tokens(llama, [[*prefix, 9, 8]], 3)


@pytest.mark.parametrize("budget", [1024, 24])
def test_samples_of_one_prompt_store_it_once(llama, budget):
    engine, prompts = hal.hf.Engine(llama, max_batch_tokens=budget), prompts_of(100) * 8
    most = max(engine.cache.stats().used_blocks for _ in engine.stream(prompts, 6, temperature=1.0, seed=0))
    assert (engine.cache.stats().hit_tokens, most) == (7 * 96, 6 + 8)


def test_prompts_that_wait_for_a_common_prefix_do_not_hold_up_others(llama):
    first, second = prompts_of(40, 40)
    prompts = [first, [*first[:35], 9], second, [*second[:20], 9]]
    tokens, sizes = watch_steps(llama, hal.hf.Engine(llama), prompts, 2)
    assert sizes == [40 + 40, 2 + 4 + 5, 2]
    assert tokens == own_tokens(llama, prompts, 2)


@pytest.mark.parametrize("label", ["adapter", "salt"])
def test_only_requests_with_the_same_label_share(llama, label):
    engine, prompts = hal.hf.Engine(llama), prompts_of(40)
    assert engine.generate(prompts * 3, 2, **{label: ["x", "y", "x"]}) == own_tokens(llama, prompts, 2) * 3
    engine.generate(prompts, 1)
    assert engine.cache.stats().hit_tokens == 32
    assert engine.cache.add("mine", prompts[0], **{label: "y"}) == 32


def test_the_pools_options_are_passed_on(llama):
    first, second = prompts_of(40, 60)
    for options, hits in [({"prefix_caching": False}, 0), ({}, 0), ({"host_memory": "1MiB"}, 32)]:
        engine = hal.hf.Engine(llama, memory=64 * TOKEN_BYTES, **options)
        engine.generate([first, second], 1)
        assert engine.generate([first], 2) == own_tokens(llama, [first], 2)
        assert engine.cache.stats().hit_tokens == hits
    model = tiny_model("mistral")
    engine = hal.hf.Engine(model, max_truncate=30)
    engine.cache.add("a", second)
    engine.forward({"a": second})
    engine.cache.truncate("a", 30)
    assert [[engine.forward({"a": [5]}).argmax()]] == own_tokens(model, [[*second[:30], 5]], 1)


def test_steps_keep_within_a_capacity(llama):
    engine, prompts = hal.hf.Engine(llama, capacity=hal.Capacity(seqs=2, tokens=8, kv_len=32)), prompts_of(20, 1, 2, 3)
    assert engine.generate(prompts, 4) == own_tokens(llama, prompts, 4)
    with pytest.raises(hal.HalError, match=r"capacity\.kv_len is 32"):
        engine.generate(prompts, 14)


def test_new_weights_forget_the_old_prefixes():
    model, prompts = tiny_model("llama"), prompts_of(64)
    engine = hal.hf.Engine(model)
    engine.generate(prompts, 2)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    assert engine.generate(prompts, 6) == own_tokens(model, prompts, 6)


def test_a_request_that_can_never_fit_is_refused_before_any_step(llama):
    engine = hal.hf.Engine(llama, memory=32 * TOKEN_BYTES)
    assert len(engine.generate(prompts_of(30), 3)[0]) == 3
    with pytest.raises(hal.HalError, match=r"Prompt 1 .* can never fit"):
        engine.stream(prompts_of(2, 30), 4)


def test_it_stops_at_eos(llama):
    prompts = prompts_of(6, 12)
    eos = own_tokens(llama, prompts, 8)[0][3]
    right = own_tokens(llama, prompts, 8, eos_token_id=eos)
    assert len(right[0]) < 8
    assert hal.hf.generate(llama, prompts, 8, eos_token_id=eos) == right
    model = tiny_model("llama", eos_token_id=[eos, 2])
    assert hal.hf.generate(model, prompts[:1], 8) == right[:1]
    assert len(hal.hf.generate(model, prompts[:1], 8, eos_token_id=[])[0]) == 8


def test_an_abandoned_stream_returns_its_blocks(llama):
    engine = hal.hf.Engine(llama)
    stream = engine.stream(prompts_of(20, 20), 9)
    next(stream)
    assert engine.cache.stats().used_blocks
    del stream
    assert engine.cache.stats().used_blocks == 0


def test_sampling_follows_its_seed_and_not_the_batching(llama):
    prompts, options = prompts_of(4, 19, 4), {"temperature": 1.3, "top_p": 0.95, "seed": 5}
    tokens = hal.hf.generate(llama, prompts, 8, **options)
    assert tokens == hal.hf.generate(llama, prompts, 8, max_batch_tokens=2, **options)
    assert tokens != hal.hf.generate(llama, prompts, 8, **{**options, "seed": 6})


def test_samples_follow_the_filtered_distribution(llama):
    tokens = torch.tensor(hal.hf.generate(llama, [[5]] * 2000, 1, temperature=0.5, top_k=3, seed=0)).flatten()
    best = llama(torch.tensor([[5]])).logits[0, -1].topk(3)
    shares = (tokens[:, None] == best.indices).float().mean(0)
    assert shares.sum() == pytest.approx(1)
    torch.testing.assert_close(shares, (best.values / 0.5).softmax(0), atol=0.04, rtol=0)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-38}])
def test_the_narrowest_filter_is_greedy(llama, options):
    assert hal.hf.generate(llama, prompts_of(8), 5, **options) == own_tokens(llama, prompts_of(8), 5)


def test_repetition_penalty_is_transformers_own(llama):
    right = own_tokens(llama, prompts_of(90), 12, repetition_penalty=2.0)
    assert right != own_tokens(llama, prompts_of(90), 12)
    assert hal.hf.generate(llama, prompts_of(90), 12, repetition_penalty=2.0) == right


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_eviction_changes_tokens_only_once_its_budget_is_reached(family):
    model, prompts = tiny_model(family), prompts_of(200, 90)
    right = hal.hf.generate(model, prompts, 10)
    assert hal.hf.generate(model, prompts, 10, evict_to_tokens=256, max_batch_tokens=64) == right
    assert hal.hf.generate(model, prompts, 10, evict_to_tokens=32) != right


@pytest.mark.parametrize("when", ["prompt", "continual"])
def test_preemption_under_eviction_keeps_the_tokens(llama, when, monkeypatch):
    prompts, options = prompts_of(40, 33, 38, 36, 20), {"evict_to_tokens": hal.Eviction(16, when=when), "block_size": 4}
    right = hal.hf.generate(llama, prompts, 40, **options)
    engine, offloaded = hal.hf.Engine(llama, memory=100 * TOKEN_BYTES, **options), []
    offload = engine.cache.offload
    monkeypatch.setattr(engine.cache, "offload", lambda request: (offloaded.append(request), offload(request)))
    assert engine.generate(prompts, 40) == right
    assert offloaded or when == "continual"
    assert engine.cache.stats().used_blocks == engine.cache.stats().host_bytes == 0


@pytest.mark.parametrize("budget", [1, 64])
def test_continual_eviction_gives_the_same_tokens_whatever_the_memory_neighbours_and_prefixes(llama, budget):
    short, long = prompts_of(20, 200)
    options = {"evict_to_tokens": hal.Eviction(48, when="continual", queries=8), "max_batch_tokens": budget}
    engine = hal.hf.Engine(llama, **options)
    (right,) = engine.generate([long], 8)
    engine.generate([long[:47]], 1)
    assert engine.generate([long], 8) == [right]
    assert engine.cache.stats().hit_tokens
    assert hal.hf.generate(llama, [short, long, long], 8, memory=112 * TOKEN_BYTES, **options)[1:] == [right] * 2


def test_weights_changed_through_data_drop_the_prefixes():
    model, prompts = tiny_model("llama"), prompts_of(50)
    engine = hal.hf.Engine(model)
    engine.generate(prompts, 8)
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(-2)
    assert engine.generate(prompts, 8) == own_tokens(model, prompts, 8)
    assert engine.cache.stats().hit_tokens == 0
    model.bfloat16()
    with pytest.raises(hal.HalError, match="Make a new Engine"):
        engine.generate(prompts, 8)


def test_a_pool_that_holds_a_request_is_not_replaced(llama, monkeypatch):
    monkeypatch.setattr("hal.hf._engine._SMALLEST_DEFAULT_POOL", 0)
    engine = hal.hf.Engine(llama)
    engine.generate(prompts_of(40), 1)
    engine.cache.add("mine", [1, 2, 3])
    engine.forward({"mine": [1, 2, 3]})
    engine.cache.offload("mine")
    engine.generate(prompts_of(*[40] * 9), 1)
    assert engine.cache.length("mine") == 3
    with pytest.raises(hal.HalError, match="after_layer must be a function"):
        engine.forward({"mine": [4]}, after_layer=5)


def test_a_quantised_cache_is_used_and_stays_close(llama):
    (prompt,), engine = prompts_of(50), hal.hf.Engine(llama, kv_dtype="int8")
    engine.cache.add(0, prompt)
    ours, theirs = engine.forward({0: prompt}, every_token=True), llama(torch.tensor([prompt])).logits[0]
    assert 1e-3 < (ours - theirs).norm() / theirs.norm() < 0.05


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hello", {}, "must be a list"),
        ([1, 2], {}, "must be a list"),
        ([[]], {}, "Prompt 0 is empty"),
        ([[1], [211]], {}, "Prompt 1's token id must be from 0 to 210"),
        ([[1.0]], {}, "must be an integer"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens"),
        ([[1]], {"max_batch_tokens": 0}, "max_batch_tokens"),
        ([[1]], {"kv_dtype": "int8", "kv_scales": "layer"}, "calibrated"),
        ([[1]], {"evict_to_tokens": hal.Eviction(8, when="manual")}, "nothing would evict"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 1.5}, "top_p"),
        ([[1]], {"num_beams": 2}, "no option num_beams"),
        ([[1]], {"backend": "nowhere"}, "no backend"),
        ([[1]], {"kv_dtype": "bfloat16"}, "query dtype float32"),
        ([[1]], {"evict_to_tokens": 0}, "evict_to_tokens"),
        ([[1]], {"memory": "lots"}, "lots"),
        ([[1]], {"salt": ["a", "b"]}, "for each prompt"),
        ([[1]], {"adapter": 3}, "adapter must be a str"),
        ([[1]], {"capacity": 3}, "capacity must be a Capacity"),
    ],
)
def test_bad_input_names_its_cause(llama, prompts, options, message):
    with pytest.raises(hal.HalError, match=message):
        hal.hf.generate(llama, prompts, **options)


def test_nothing_to_do_gives_empty_lists(llama):
    assert hal.hf.generate(llama, []) == []
    assert hal.hf.generate(llama, [[1], [2]], 0) == [[], []]


def test_a_tree_of_drafts_gives_each_path_its_own_logits(llama):
    (prompt,), engine = prompts_of(20), hal.hf.Engine(llama)
    engine.cache.add("a", prompt)
    engine.forward({"a": prompt})
    tree = {"every_token": True, "parents": {"a": [-1, 0, 0, 2]}, "accept": lambda logits: {"a": [0, 2, 3]}}
    logits = torch.cat([engine.forward({"a": [5, 6, 7, 8]}, **tree)[[0, 2, 3]], engine.forward({"a": [9]})])
    torch.testing.assert_close(logits, llama(torch.tensor([[*prompt, 5, 7, 8, 9]])).logits[0, -4:], atol=1e-4, rtol=0)
