import json

import pytest
import tokenizers
import transformers

import hal
from hal._cli import main
from tests.hf.tiny import own_tokens, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(211)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    tiny_model("llama").save_pretrained(path)
    return str(path)


def test_it_prints_each_prompt_with_its_text_and_the_speed(folder, capsys):
    assert main(["generate", folder, "w5 w6", "w9", "--max-new-tokens", "4"]) == 0
    first, second = (" ".join(f"w{t}" for t in new) for new in own_tokens(tiny_model("llama"), [[5, 6], [9]], 4))
    printed = capsys.readouterr()
    assert printed.out == f"w5 w6 {first}\n\nw9 {second}\n"
    assert "8 tokens in" in printed.err
    assert "tokens/s" in printed.err


def test_json_is_one_object(folder, capsys):
    options = ["--max-new-tokens", "3", "--kv-dtype", "int8", "--evict-to-tokens", "64", "--backend", "reference"]
    assert main(["generate", folder, "w5 w6", "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["backend"], report["new_tokens"], len(report["outputs"][0]["tokens"])) == ("reference", 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "Prompt 0 is empty"), (["w1", "--chat"], "no chat template"), (["w1", "--kv-dtype", "int3"], "int3")],
)
def test_a_wrong_request_exits_with_2(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_without_a_model_exits_with_2(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "hello"]) == 2
    assert "config.json" in capsys.readouterr().err


@pytest.mark.parametrize("role", ["eos_token", "eot_token"])
def test_only_a_chat_stops_at_the_tokenizers_end_of_turn(folder, tmp_path, capsys, role):
    [tokens] = own_tokens(tiny_model("llama"), [[5, 6]], 4)
    end = tokens.index(tokens[2])
    core = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    special = {role: f"w{tokens[end]}", "chat_template": "{{ messages[0].content }}"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(tmp_path)
    tiny_model("llama").save_pretrained(tmp_path)

    def output(*flags):
        assert main(["generate", str(tmp_path), "w5 w6", "--max-new-tokens", "4", "--json", *flags]) == 0
        [only] = json.loads(capsys.readouterr().out)["outputs"]
        return only["tokens"], only["text"]

    assert output("--chat") == (tokens[: end + 1], "".join(f" w{token}" for token in tokens[:end]))
    assert output() == (tokens, "".join(f" w{token}" for token in tokens))


def test_a_second_run_resumes_from_the_prefix_store(folder, tmp_path, capsys, monkeypatch):
    hits, flush = [], hal.KVCache.flush

    def noting_hits(cache):
        hits.append(cache.stats().tiers["store"].hit_tokens)
        flush(cache)

    def tokens():
        prompt = " ".join(f"w{index}" for index in range(3, 43))
        assert (
            main(["generate", folder, prompt, "--max-new-tokens", "3", "--json", "--prefix-store", str(tmp_path)]) == 0
        )
        return json.loads(capsys.readouterr().out)["outputs"][0]["tokens"], hits[-1]

    monkeypatch.setattr(hal.KVCache, "flush", noting_hits)
    [expected] = own_tokens(tiny_model("llama"), [list(range(3, 43))], 3)
    assert [tokens(), tokens()] == [(expected, 0), (expected, 32)]
