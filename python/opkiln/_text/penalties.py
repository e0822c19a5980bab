"""What a model's generation settings do to its logits, whichever way tokens are then drawn."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

from opkiln._text import methods

# Settings that transformers would apply and the sampler lacks, each with its idle value.
_REFUSED: dict[str, Any] = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "sequence_bias": [],
    "watermarking_config": None,
}


@dataclasses.dataclass(frozen=True)
class Penalties:
    """The fields have the names and meanings of transformers' ``GenerationConfig``."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0  # These two are OpenAI's.
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, tuple):
                is_valid, wanted = all(map(_is_count, value)), "a list of token ids"
            elif isinstance(field.default, int):
                is_valid, wanted = _is_count(value), "a whole number"
            else:
                is_valid, wanted = isinstance(value, int | float) and math.isfinite(value), "finite"
            if not is_valid:
                raise ValueError(f"{field.name} must be {wanted}, got {value!r}")
        if self.repetition_penalty <= 0:
            raise ValueError(f"repetition_penalty must be above 0, got {self.repetition_penalty}")

    @classmethod
    def of_config(cls, config: Any, vocabulary_size: int, stop_tokens: list[int]) -> Self:
        """From a ``GenerationConfig``. A setting that would be ignored is a ValueError."""
        for name, idle in _REFUSED.items():
            if getattr(config, name, None) not in (None, idle):
                raise ValueError(f"{name} is set, and opkiln's sampler can't apply it")
        given = {it.name: getattr(config, it.name, None) for it in dataclasses.fields(cls)}
        words = getattr(config, "bad_words_ids", None) or []
        if any(len(word) != 1 for word in words):
            raise ValueError("bad_words_ids has runs of tokens, which opkiln's sampler can't ban")
        # As in transformers, a stop token is no bad word, and one past the vocabulary is idle.
        banned = [token for (token,) in words if token not in stop_tokens]
        for name, more in (("suppress_tokens", banned), ("begin_suppress_tokens", [])):
            tokens = [*(given[name] or ()), *more]
            given[name] = tuple(it for it in tokens if not _is_count(it) or it < vocabulary_size)
        return cls(**{name: value for name, value in given.items() if value is not None})

    @classmethod
    def of_program(cls, read: Callable[[str], list[Any]]) -> Self:
        """``read`` gives the results of a constant method, or none if the program lacks it."""
        found = {}
        for field in dataclasses.fields(cls):
            if values := read(methods.PENALTY_PREFIX + field.name):
                found[field.name] = tuple(values) if field.default == () else values[0]
        return cls(**found)  # type: ignore[arg-type]

    def constants(self) -> dict[str, Any]:
        """A constant method for each setting that is not idle."""
        idle = vars(type(self)())
        return {
            methods.PENALTY_PREFIX + name: list(it) if idle[name] == () else type(idle[name])(it)
            for name, it in vars(self).items()
            if it != idle[name]
        }


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
