"""Turns the replies' tokens into text, and prints it, as they come."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

_UNFINISHED = "\ufffd"  # how tokenizers decode a part of a character


class Reply:
    """The text that follows a prompt. Special tokens stay, as they may divide thinking from the answer."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop_tokens: Collection[int]) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._decoded: list[int] = []  # the last tokens whose text is known
        self._waiting: list[int] = []  # those after them
        self._start_after(list(prompt))

    @property
    def finish_reason(self) -> str:
        """Why a finished reply ended, in the words of OpenAI's API: "stop" at a stop token, or else "length"."""
        return "stop" if self.tokens and self.tokens[-1] in self._stop_tokens else "length"

    def add(self, token: int) -> str:
        """Takes the next token, and gives the text that it completes."""
        self.tokens.append(token)
        if token in self._stop_tokens:
            return ""
        self._waiting.append(token)
        if self._stream is None:
            return ""
        try:
            piece: str | None = self._stream.step(self._tokenizer.backend_tokenizer, token)
        except Exception:  # the library raises a bare Exception when invalid UTF-8 changes the text that it has given
            return self.flush()
        if piece is None:
            return ""
        self._decoded, self._waiting = self._waiting, []
        self.text += piece
        return piece

    def flush(self) -> str:
        """Gives the text of the tokens that still wait, even if they end within a character."""
        before, whole = self._decode(self._decoded), self._decode(self._decoded + self._waiting)
        piece = whole.removeprefix(before) if whole.startswith(before) else self._decode(self._waiting)
        self._start_after(self._waiting)
        self.text += piece
        return piece

    def _start_after(self, tokens: list[int]) -> None:
        """Starts a new stream. It needs the tokens before it, on which a leading space can depend."""
        from tokenizers.decoders import DecodeStream

        if self._decode(tokens).endswith(_UNFINISHED):  # the stream would hold them back, and then repeat them
            tokens = self._tokenizer.encode(".", add_special_tokens=False)
        self._decoded, self._waiting = tokens, []
        # A tokenizer that is not built on the tokenizers library has no stream: its text comes with `flush`.
        streams = hasattr(self._tokenizer, "backend_tokenizer")
        self._stream = DecodeStream(ids=tokens, skip_special_tokens=False) if streams else None

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))


class Transcript:
    """Prints each opening with its reply, in order. A reply streams once all those before it have ended."""

    def __init__(self, openings: list[str], replies: list[Reply], most_tokens: int) -> None:
        self._unprinted, self._replies, self._most_tokens = list(openings), replies, most_tokens
        self._streaming = 0

    def print(self, tokens: Iterable[tuple[int, int]]) -> None:
        """Takes pairs of a reply's index and its next token."""
        for index, token in tokens:
            self._unprinted[index] += self._replies[index].add(token)
            self._catch_up()
        self._catch_up()

    def _catch_up(self) -> None:
        while self._streaming < len(self._replies):
            index, reply = self._streaming, self._replies[self._streaming]
            print(self._unprinted[index], end="")
            self._unprinted[index] = ""
            if reply.finish_reason != "stop" and len(reply.tokens) < self._most_tokens:
                return
            self._streaming += 1
            print(reply.flush(), end="\n\n" if self._streaming < len(self._replies) else "\n")
