"""Turns a request's body into the answers that the scheduler is to make."""

import contextlib
from collections.abc import Iterator
from typing import Any

from opkiln._base.limits import MAX_SEED
from opkiln._serve.errors import ApiError
from opkiln._serve.guides import Bias, Grammar, Grammars
from opkiln._serve.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody
from opkiln._text.answer import Answer, Guide
from opkiln._text.generation import Generation, Request
from opkiln._text.language_model import LanguageModel, parts_of
from opkiln._text.stop_strings import check_stop_strings

_COMPLETION_TOKENS = 16  # OpenAI's default.


@contextlib.contextmanager
def _errors_naming(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        message = str(error) if str(error).startswith(field) else f"{field}: {error}"
        code = "context_length_exceeded" if "the context limit is" in message else None
        raise ApiError(400, message, field, code) from None


class AnswerMaker:
    def __init__(self, model: LanguageModel, max_new_tokens: int | None) -> None:
        self._language_model = model
        self._model = parts_of(model)[0]
        self._max_new_tokens = max_new_tokens or model.context
        self._grammars = Grammars(self._model)

    def for_chat(self, body: ChatBody) -> list[Answer]:
        if not self._language_model.has_chat_template:
            raise ApiError(400, "the model has no chat template; use /v1/completions", "messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens differs from max_completion_tokens", "max_tokens")
        prompt = self._encode("messages", [it.for_template() for it in body.messages], raw=False)
        field = "max_tokens" if body.max_tokens else "max_completion_tokens"
        count = self._count(field, getattr(body, field), prompt)
        alternatives = body.top_logprobs if body.logprobs else None
        return self._answers(body, [(prompt, count)], alternatives, scores_prompt=False)

    def for_completion(self, body: CompletionBody) -> list[Answer]:
        given = body.prompt
        is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
        texts = given if is_many else [given]
        if len(texts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"prompts times n must be at most {MAX_CHOICES}", "prompt")
        prompts = [self._encode("prompt", text, raw=True) for text in texts]
        counts = [self._count("max_tokens", body.max_tokens, prompt) for prompt in prompts]
        if body.max_tokens is None:
            counts = [min(count, _COMPLETION_TOKENS) for count in counts]
        scores_prompt = body.echo and body.logprobs is not None
        return self._answers(
            body, list(zip(prompts, counts, strict=True)), body.logprobs, scores_prompt
        )

    def _encode(self, field: str, prompt: Any, raw: bool) -> list[int]:
        with _errors_naming(field):
            if raw and isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
                raise TypeError("prompt must be text or token ids")
            ids = self._language_model.encode(prompt, raw)
            self._model.check_prompt(ids)
            return ids

    def _count(self, field: str, asked: int | None, prompt: list[int]) -> int:
        context = self._language_model.context
        if asked is None:
            return min(self._max_new_tokens, context - len(prompt))
        if len(prompt) + asked > context:
            message = (
                f"{field} is {asked} and the prompt has {len(prompt)} tokens, "
                f"but the context limit is {context}"
            )
            raise ApiError(400, message, field, "context_length_exceeded")
        if asked > self._max_new_tokens:
            raise ApiError(400, f"{field} must be at most {self._max_new_tokens}", field)
        return asked

    def _answers(
        self,
        body: Body,
        prompts: list[tuple[list[int], int]],
        alternatives: int | None,
        scores_prompt: bool,
    ) -> list[Answer]:
        with _errors_naming("stop"):
            if isinstance(body.stop, dict):
                raise TypeError("stop must be a string or a list of them")
            stop = check_stop_strings("stop", [] if body.stop is None else body.stop)
        with _errors_naming("logit_bias"):
            size = self._language_model.vocabulary_size
            biases: list[Guide] = [Bias(body.logit_bias, size)] if body.logit_bias else []
        with _errors_naming("response_format"):
            grammar = self._grammar(body)

        def answer(prompt: list[int], count: int, choice: int) -> Answer:
            request = Request(
                self._model,
                count,
                body.temperature if body.top_p > 0 else 0,
                body.top_p or 1,
                max(body.top_k, 0),
                body.min_p,
                body.repetition_penalty,
                None if body.seed is None else (body.seed + choice) % (MAX_SEED + 1),
                stop,
                body.ignore_eos,
                body.presence_penalty,
                body.frequency_penalty,
            )
            guides = [*biases, grammar.copy()] if grammar else biases
            return Answer(request, Generation(prompt), guides, alternatives, scores_prompt)

        return [answer(*prompt, choice) for prompt in prompts for choice in range(body.n)]

    def _grammar(self, body: Body) -> Grammar | None:
        kind, schema = body.response_format.type, body.response_format.json_schema
        if (kind == "json_schema") != (schema is not None):
            raise ValueError("json_schema must be given for that type, and for no other")
        if kind == "text":
            return None
        return self._grammars.of_schema(schema.definition if schema else {"type": "object"})
