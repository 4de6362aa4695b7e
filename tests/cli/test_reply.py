"""The text of a reply, from its tokens."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hal._cli.reply import Reply


def byte_fallback():
    """As Llama-2's: words with a leading space, and a token for each byte of anything else."""
    names = ["<s>", "</s>", "<think>", "▁a", "!", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    core.decoder = decoders.Sequence(list(steps))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=names[:3])


def byte_level():
    """As GPT-2's."""
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


FALLBACK = byte_fallback()
TOKENIZERS = {"byte fallback": FALLBACK, "byte level": byte_level(), "no stream": transformers.ByT5Tokenizer()}
TEXT = st.text("a! \né龘깰😀\ufffd", max_size=6)


def pieces(tokenizer, prompt, tokens, stop_tokens=()):
    reply = Reply(tokenizer, tokenizer.encode(prompt, add_special_tokens=False), stop_tokens)
    given_out = [*map(reply.add, tokens), reply.flush()]
    assert (reply.text, reply.tokens) == ("".join(given_out), tokens)
    return given_out


def named(*names):
    return FALLBACK.convert_tokens_to_ids(list(names))


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
@given(prompt=TEXT, text=TEXT)
def test_any_text_follows_any_prompt_unchanged(tokenizer, prompt, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(pieces(tokenizer, "a" + prompt, tokens)) == text


def test_a_character_comes_as_soon_as_it_is_whole():
    assert pieces(FALLBACK, "龘齉", named("<0xEA>", "<0xB9>", "<0xB0>", "!")) == ["", "", "깰", "!", ""]


@pytest.mark.parametrize("prompt", ["!", "龘", "\ufffd"])
def test_the_first_word_keeps_its_space(prompt):
    assert pieces(FALLBACK, prompt, named("▁a")) == [" a", ""]


def test_markers_stay_and_the_stop_token_goes():
    tokens = named("!", "<think>", "!", "</s>")
    assert "".join(pieces(FALLBACK, "!", tokens, named("</s>"))) == "!<think>!"


def test_broken_bytes_spoil_only_themselves():
    tokens = named("<0xC3>", "<0xA9>", "<0xFF>", "!", "▁a", "<0xC3>", "<0xA9>", "<0xEA>")
    assert "".join(pieces(FALLBACK, "龘", tokens)) == "é\ufffd! aé\ufffd"
