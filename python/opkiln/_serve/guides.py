"""What a request does to its logits: a bias, and the mask of a JSON schema from llguidance."""

import threading
from typing import Any

import llguidance
import numpy as np
import torch

from opkiln._text.model import TextModel

# Where any white space is allowed, a small model can write it without end.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class SchemaError(ValueError):
    """A schema turned out too complex in the middle of an answer."""


class Bias:
    def __init__(self, biases: dict[str, Any], vocabulary_size: int) -> None:
        for token, bias in biases.items():
            if not (token.isdecimal() and len(token) < 12 and int(token) < vocabulary_size):
                raise ValueError(f"{token!r:.40} is no token id below {vocabulary_size}")
            if type(bias) not in (int, float) or not -100 <= bias <= 100:
                raise ValueError(f"the bias of token {token} must be from -100 to 100")
        self._tokens = torch.tensor([int(token) for token in biases])
        self._biases = torch.tensor(list(biases.values()), dtype=torch.float32)

    def apply(self, logits: torch.Tensor) -> None:
        logits.index_add_(0, self._tokens.to(logits.device), self._biases.to(logits.device))

    def accept(self, token: int) -> bool:
        return False


class Grammar:
    """One answer's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def apply(self, logits: torch.Tensor) -> None:
        is_banned = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        self._check()
        logits.masked_fill_(torch.from_numpy(is_banned).to(logits.device), -torch.inf)

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.stop_reason()  # Its whole message would quote the answer.
            raise SchemaError(f"response_format: the schema can't be followed ({reason})")


class Grammars:
    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    def of_schema(self, schema: dict[str, Any]) -> Grammar:
        """llguidance refuses a keyword that it can't enforce, and a ``$ref`` to another file."""
        if "x-guidance" in schema:
            raise ValueError("x-guidance is not supported")
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary(), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error()[:500])
        return Grammar(matcher)

    def _vocabulary(self) -> llguidance.LLTokenizer:
        """It takes a second and much memory, so it is made for the first schema."""
        model = self._model
        if model.codec is None or not model.stop_tokens:
            raise ValueError("it needs a model with a tokenizer and a stop token")
        with self._lock:
            if self._tokenizer is None:
                size = max(model.decoder.vocabulary_size, model.codec.texts.count)
                self._tokenizer = llguidance.LLTokenizer(
                    model.codec.definition,
                    size,
                    model.stop_tokens,
                    llguidance.LLTokenizer.json_slices(),
                )
            return self._tokenizer
