"""What `hal generate` takes as a prompt, and what it tells the user beside the replies."""

import contextlib
import io
import json
import sys

import pytest
import tokenizers
import transformers

import hal.hf
from hal._cli import checkpoint, generate, main, output
from hal._cli.reply import Reply, Transcript
from tests.hf.tiny import own_tokens, tiny_model

TEMPLATE = "{% for turn in messages %}{{ 'w1' if turn.role == 'system' else 'w2' }} {{ turn.content }} {% endfor %}"
NO_FLAGS = dict.fromkeys(generate._SAMPLING_OPTIONS)


def word_tokenizer(template=TEMPLATE):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(211)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that asks for sampling, and whose first token after "w5 w6" is its EOS."""
    path, model = tmp_path_factory.mktemp("model"), tiny_model("llama")
    word_tokenizer().save_pretrained(path)
    model.save_pretrained(path)
    eos = own_tokens(model, [[5, 6]], 1)[0][0]
    transformers.GenerationConfig(do_sample=True, top_p=0.9, eos_token_id=eos).save_pretrained(path)
    return str(path)


@pytest.fixture
def run(folder, capsys):
    def printed(*arguments, status=0):
        assert main(["generate", folder, "--max-new-tokens", "3", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out, err

    return printed


class Terminal(io.StringIO):
    def isatty(self):
        return True


def pipe_in(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_each_reply_says_why_it_stopped(run):
    report, _ = run("w5 w6", "w9", "--json")
    assert [(len(x["tokens"]), x["finish_reason"]) for x in report["outputs"]] == [(1, "stop"), (3, "length")]
    out, err = run("w5 w6", "w9")
    assert out == "\n\n".join(x["prompt"] + x["text"] for x in report["outputs"]) + "\n"
    assert "Reply 1 stopped after 1 token: the model gave a stop token." in err
    assert "Reply 2 stopped after 3 tokens: it reached the length limit" in err
    assert run("w5 w6", "--json", "--max-new-tokens", 1)[0]["outputs"][0]["finish_reason"] == "stop"
    assert run("w5", "w9", "--max-new-tokens", 0)[0] == "w5\n\nw9\n"


def test_a_reply_streams_once_those_before_it_have_ended(capsys):
    shown = []

    def tokens():
        for pair in [(1, 7), (0, 8), (0, 3), (1, 9), (1, 10)]:
            yield pair
            shown.append(capsys.readouterr().out)

    Transcript(["A", "B"], [Reply(word_tokenizer(), [1], [3]) for _ in "AB"], most_tokens=3).print(tokens())
    assert shown == ["A", " w8", "\n\nB w7", " w9", " w10\n"]


def test_a_log_gets_a_plain_line_for_each_stage(run, monkeypatch):
    monkeypatch.setattr(output, "_SECONDS_BETWEEN_LOG_LINES", 0)
    _, err = run("w9", "--json", "--temperature", 0)
    stages = [line.removeprefix("hal: ").split()[0] for line in err.splitlines()]
    assert stages == ["importing", "loading", "checking", "running", *["generated"] * 3]
    assert run("w9", "--quiet", "--temperature", 0)[1] == ""


def test_a_terminal_gets_a_line_that_leaves_no_trace(folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(checkpoint, "progress_bars", lambda: contextlib.nullcontext(False))
    with contextlib.redirect_stderr(Terminal()) as terminal, contextlib.redirect_stdout(terminal):
        assert main(["generate", folder, "w9", "--json", "--max-new-tokens", "2", "--temperature", "0"]) == 0
    *erased, kept = terminal.getvalue().split("\r\x1b[K")
    assert "hal: importing torch and transformers..." in erased
    assert "\n" not in "".join(erased)
    assert json.loads(kept)["new_tokens"] == 2


def test_prompts_come_from_arguments_files_and_stdin(run, tmp_path, monkeypatch):
    (tmp_path / "windows.txt").write_bytes("\ufeffw7\r\nw8\r\n\r\n".encode())
    pipe_in(monkeypatch, b"  w9\n")
    report, _ = run("w4", "--prompt-file", tmp_path / "windows.txt", "--prompt-file", "-", "--json")
    assert report["outputs"] == run("w4", "w7\nw8", "  w9", "--json")[0]["outputs"]
    pipe_in(monkeypatch, "w3 é\n".encode())
    assert [output["prompt"] for output in run("--json")[0]["outputs"]] == ["w3 é"]


def test_a_dash_is_still_a_prompt(run):
    report, err = run("-", "--json")
    assert report["outputs"][0]["prompt"] == "-"
    assert "--prompt-file -" in err


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"\n", [], "stdin is empty"),
        ("é".encode("cp1252"), [], "not UTF-8"),
        ("w1".encode("utf-16"), [], "not UTF-8"),
        ("w1".encode("utf-16-le"), [], "NUL bytes"),
        (b"w1", ["--prompt-file", "-", "--prompt-file", "-"], "only one prompt"),
        (b"", ["--prompt-file", "/dev/zero"], "larger than 16 MiB"),
        (b"", ["--prompt-file", "no/such.txt"], "no/such.txt: No such file"),
    ],
)
def test_a_bad_prompt_is_refused_before_the_model_loads(run, monkeypatch, content, arguments, message):
    pipe_in(monkeypatch, content)
    _, err = run(*arguments, status=2)
    assert message in err
    assert "loading" not in err


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--top-p", 2, "top_p must be from 0 to 1"),
        ("--temperature", "nan", "temperature must be"),
        ("--kv-dtype", "int33", "Unknown dtype 'int33'"),
        ("--value-dtype", "", "Unknown dtype ''"),
        ("--max-batch-tokens", 0, "--max-batch-tokens must be"),
        ("--evict-to-tokens", -1, "--evict-to-tokens must be"),
    ],
)
def test_a_bad_value_is_refused_before_the_model_loads(run, flag, value, message):
    _, err = run("w9", flag, value, status=2)
    assert message in err
    assert "loading" not in err


def test_a_sequence_that_may_outgrow_the_models_context_is_reported(run):
    assert run("w9 " * 509, "--json", "--temperature", 0)[0]["notes"] == []
    report, err = run("w5", "w9 " * 510, "--json", "--quiet", "--temperature", 0)
    [note] = report["notes"]
    assert "at most 512 tokens, but a prompt has 510 and its reply may add 3." in note
    assert err == f"hal: warning: {note}\n"


@pytest.mark.parametrize("way", ["argument", "file", "stdin", "system"])
def test_a_prompt_far_past_the_context_is_refused_from_its_start(run, way, tmp_path, monkeypatch):
    text, tokenised, tokenise = "w9 " * 10**6, [], transformers.PreTrainedTokenizerFast.__call__

    def counting(self, piece, **options):
        tokenised.append(len(piece))
        return tokenise(self, piece, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", counting)
    monkeypatch.delattr(checkpoint, "load_model")
    (tmp_path / "prompt").write_text(text)
    pipe_in(monkeypatch, text.encode())
    ways = {"argument": ["w5", text, "--chat"], "file": ["--prompt-file", tmp_path / "prompt"], "stdin": []}
    _, err = run(*ways.get(way, ["w5", "--system", text]), status=2)
    assert "more than 2,048 tokens, which is far past the model's context of 512" in err
    assert 0 < sum(tokenised) < 10**5


def test_a_long_text_of_few_tokens_is_not_refused(run):
    spaced = run("w9" + " " * 300_000 + "w7", "--json", "--temperature", 0)[0]
    assert spaced["outputs"][0]["tokens"] == run("w9 w7", "--json", "--temperature", 0)[0]["outputs"][0]["tokens"]


def test_there_is_a_limit_without_a_context_and_over_all_prompts(run, monkeypatch):
    assert "characters in all" in run(*["w9" * 2**20] * 33, status=2)[1]
    monkeypatch.setattr(checkpoint, "_MOST_EXCESS_TOKENS", 9)
    checkpoint.refuse_huge_prompts(word_tokenizer(), ["w9 " * 9], None, None)
    with pytest.raises(hal.HalError, match="Prompt 2 has more than 9 tokens"):
        checkpoint.refuse_huge_prompts(word_tokenizer(), ["w9", "w9 " * 10], None, None)


def test_a_terminal_is_not_waited_on_for_a_prompt(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", Terminal())
    assert "There is no prompt" in run(status=2)[1]


def test_a_system_prompt_precedes_each_prompt(run):
    outputs = run("w8", "w9", "--system", "w7", "--json")[0]["outputs"]
    expected = run("w1 w7 w2 w8", "w1 w7 w2 w9", "--json")[0]["outputs"]
    assert [output["tokens"] for output in outputs] == [output["tokens"] for output in expected]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template. Drop --system"),
        ("{{ messages[-1].content }}", "ignores a system prompt"),
        ("{{ raise_exception('No system role') }}", "refuses a system prompt.*No system role"),
    ],
)
def test_a_system_prompt_that_would_be_lost_is_refused(template, message):
    with pytest.raises(hal.HalError, match=message):
        checkpoint.encode(word_tokenizer(template), "w1", True, "w2")


def test_unused_sampling_is_reported_with_the_flags_that_use_it(run):
    report, err = run("w9", "--json", "--quiet")
    [note] = report["notes"]
    assert err == f"hal: warning: {note}\n"
    assert note.endswith("greedy. To follow the config, pass --temperature 1.0 --top-p 0.9.")
    assert run("w9", "--json", "--temperature", 1.0, "--top-p", 0.9)[0]["notes"] == []


@pytest.mark.parametrize(
    ("config", "flags", "ending"),
    [
        ({}, {}, None),
        ({"do_sample": False, "temperature": 0.6}, {}, None),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0}, None),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.9}, None),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"seed": 1}, "pass --temperature 0.6 --top-k 20."),
        ({"do_sample": True, "temperature": 0.6, "top_p": 1.0}, {"top_k": 5}, "pass --temperature 0.6."),
        ({"repetition_penalty": 1.1}, {}, "pass --repetition-penalty 1.1."),
        ({"num_beams": 4}, {}, "num_beams to 4, which hal generate does not offer."),
    ],
)
def test_only_what_is_neither_followed_nor_overruled_is_reported(config, flags, ending):
    notes = list(checkpoint.unused_settings(transformers.GenerationConfig(**config), NO_FLAGS | flags))
    assert [note.endswith(ending) for note in notes] == ([] if ending is None else [True])


def test_the_format_flags_reach_the_cache(run, monkeypatch):
    specs, stream = [], hal.hf.Engine.stream

    def noting_the_spec(engine, *arguments, **options):
        specs.append(engine.cache.layers[0].spec)
        return stream(engine, *arguments, **options)

    monkeypatch.setattr(hal.hf.Engine, "stream", noting_the_spec)
    run("w9", "--kv-dtype", "fp8", "--value-dtype", "int4", "--rotate", "--memory", "1MiB")
    assert [(spec.dtype, spec.value_dtype, spec.rotate) for spec in specs] == [("float8_e4m3fn", "int4", True)]


def test_a_hit_in_the_store_is_reported(run, tmp_path):
    arguments = "w9 " * 40, "--prefix-store", tmp_path, "--dtype", "fp32"
    assert "The store supplied 0 of the prompts' 40 tokens." in run(*arguments)[1]
    assert run(*arguments, "--json")[0]["tokens_from_store"] == 32
