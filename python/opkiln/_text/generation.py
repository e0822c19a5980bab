"""The settings of one answer, and its result."""

import dataclasses
from collections.abc import Sequence

from opkiln._base.checks import check_integer, check_number
from opkiln._base.limits import MAX_CONTEXT
from opkiln._text.model import TextModel
from opkiln._text.sampling import Sampling
from opkiln._text.stop_strings import check_stop_strings


@dataclasses.dataclass
class Generation:
    """An answer, and what it took.

    Attributes:
        prompt: the ids that the model was given.
        tokens: those that it made, without the stop token.
        text: None if the model has no tokenizer.
        stop_reason: ``"stop"`` for a stop token or string, ``"length"`` or ``"context"``.
        cached_tokens: how many of the prompt's were not computed again.
        prefill_seconds: until the first new token. Each later one, or a stop token, is a step.
        load_seconds: what opening the model took, once for all its answers.
    """

    prompt: list[int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str | None = None
    stop_reason: str = "length"
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_steps: int = 0
    load_seconds: float = 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens a second."""
        return self.decode_steps / self.decode_seconds if self.decode_steps else 0.0

    def summary(self) -> str:
        """The speeds, as one line."""
        computed = len(self.prompt) - self.cached_tokens
        text = f"prefill {computed} tokens at {computed / self.prefill_seconds:.1f} tokens/s"
        if self.decode_steps:
            text += f", decode {self.decode_steps} at {self.decode_rate:.1f} tokens/s"
        return text


Generation.__module__ = "opkiln"


class Request:
    """The checked settings of ``LanguageModel.generate``, which has their meanings."""

    def __init__(
        self,
        model: TextModel,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        ignore_stop: bool = False,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
    ) -> None:
        self.model = model
        self.max_new_tokens = check_integer("max_new_tokens", max_new_tokens, 1, MAX_CONTEXT)
        self.sampling = Sampling(temperature, top_p, top_k, min_p, seed)
        penalties = {
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
        }
        given = {name: check_number(name, it) for name, it in penalties.items() if it is not None}
        self.penalties = dataclasses.replace(model.penalties, **given)  # type: ignore[arg-type]
        self.stop_strings = check_stop_strings("stop", () if stop is None else stop)
        if self.stop_strings and model.codec is None:
            raise ValueError(f"stop needs a tokenizer, and {model.name} has none")
        self.stop_strings += [] if ignore_stop or model.codec is None else model.stop_strings
        self.stop_tokens = frozenset(() if ignore_stop else model.stop_tokens)
