"""Answers in the form of OpenAI's responses, whole or in chunks."""

import abc
import codecs
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from opkiln._text.answer import Answer
from opkiln._text.codec import Codec
from opkiln._text.logprobs import Scored

Json = dict[str, Any]


class Reply(abc.ABC):
    """Reads answers while the scheduler's thread adds to them."""

    prefix: ClassVar[str]
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model: str, codec: Codec, answers: Sequence[Answer], n: int) -> None:
        self.answers = answers
        self._codec = codec
        self._prompts = answers[::n]  # A prompt counts once for all its choices.
        identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        # For each unfinished choice, how many of its pieces and scores have been given.
        self._given = dict.fromkeys(range(len(answers)), (0, 0))
        self._begun: set[int] = set()

    @property
    def is_finished(self) -> bool:
        return not self._given

    def whole(self) -> Json:
        choices = list(self._news(is_chunk=False))
        return self._head | {"object": self.kind, "choices": choices, "usage": self.usage()}

    def chunks(self) -> Iterator[Json]:
        """One for each choice that has gone on since the last call."""
        for choice in self._news(is_chunk=True):
            yield self._head | {"object": self.chunk_kind, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        prompt = sum(len(it.result.prompt) for it in self._prompts)
        made = sum(len(it.result.tokens) for it in self.answers)
        cached = sum(it.result.cached_tokens for it in self._prompts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _news(self, is_chunk: bool) -> Iterator[Json]:
        for index, (pieces_given, scores_given) in list(self._given.items()):
            answer = self.answers[index]
            is_done = answer.is_done and answer.error is None  # First, so that no piece is missed.
            if not is_done and not answer.result.tokens:
                continue
            pieces, scores = answer.pieces[pieces_given:], answer.scores[scores_given:]
            if not (is_done or pieces or scores):
                continue
            self._given[index] = pieces_given + len(pieces), scores_given + len(scores)
            choice = self._choice(index, "".join(pieces), scores, is_chunk)
            self._begun.add(index)
            reason = "stop" if answer.result.stop_reason == "stop" else "length"
            yield {"index": index, **choice, "finish_reason": reason if is_done else None}
            if is_done:
                del self._given[index]

    @abc.abstractmethod
    def _choice(self, index: int, text: str, scores: list[Scored], is_chunk: bool) -> Json: ...

    def _spelling(self, token: int) -> str:
        """As OpenAI spells a token that is part of a character."""
        data = self._codec.texts[token]
        try:
            return data.decode() or self._codec.texts.name_of(token)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, index: int, text: str, scores: list[Scored], is_chunk: bool) -> Json:
        message = ({} if index in self._begun else {"role": "assistant"}) | {"content": text}
        content = [
            self._entry(it.token, it.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in it.likeliest]}
            for it in scores
        ]
        logprobs = None if self.answers[index].alternatives is None else {"content": content}
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._codec.texts[token])
        return {"token": self._spelling(token), "logprob": logprob, "bytes": data}


class CompletionReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, codec: Codec, answers: Sequence[Answer], n: int, echo: bool
    ) -> None:
        super().__init__(model, codec, answers, n)
        self._echo = echo
        self._lengths = [0] * len(answers)  # In characters, of the tokens scored so far.
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in answers]

    def _choice(self, index: int, text: str, scores: list[Scored], is_chunk: bool) -> Json:
        answer = self.answers[index]
        unscored = []  # Nothing comes before a prompt's first token.
        if self._echo and index not in self._begun:
            data = b"".join(self._codec.texts[token] for token in answer.result.prompt)
            text, unscored = data.decode(errors="replace") + text, answer.result.prompt[:1]
        if answer.alternatives is None:
            return {"text": text, "logprobs": None}
        tokens, nothing = [*unscored, *(it.token for it in scores)], [None] * len(unscored)
        likeliest = (
            {self._spelling(token): value for token, value in [*it.likeliest, it[:2]]}
            for it in scores
        )
        logprobs = {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [*nothing, *(it.logprob for it in scores)],
            "top_logprobs": [*nothing, *likeliest],
            "text_offset": [self._offset(index, token) for token in tokens],
        }
        return {"text": text, "logprobs": logprobs}

    def _offset(self, index: int, token: int) -> int:
        offset = self._lengths[index]
        self._lengths[index] += len(self._decoders[index].decode(self._codec.texts[token]))
        return offset
