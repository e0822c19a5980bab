"""Drives the sampler's op through answers. src/text does the same for one in C++."""

import array
import dataclasses
import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opkiln._base.checks import check_integer, check_number
from opkiln._base.limits import MAX_SEED
from opkiln._executorch.program import Program
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._text.penalties import Penalties

_sample_rows = ops._sample_rows.default


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The defaults pick the likeliest."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "min_p"):
            object.__setattr__(self, name, check_number(name, getattr(self, name)))
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}")
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 0, 2**31 - 1)
        if self.seed is not None:
            check_integer("seed", self.seed, 0, MAX_SEED)


class Sampler:
    """The settings and the state with which one answer's tokens are picked."""

    def __init__(
        self,
        sampling: Sampling,
        penalties: Penalties,
        prompt: Sequence[int],
        stop_tokens: Sequence[int] = (),
    ) -> None:
        self._settings = (
            *(sampling.temperature, sampling.top_p, sampling.min_p),
            penalties.repetition_penalty,
            penalties.presence_penalty,
            penalties.frequency_penalty,
            sampling.top_k or 0,
            secrets.randbits(32) if sampling.seed is None else sampling.seed,
            penalties.no_repeat_ngram_size,
            len(prompt),
        )
        self._draws = 0
        self._penalties = None if penalties == Penalties() else penalties
        self._history = array.array("q", prompt if self._penalties else ())
        self._prompt_length = len(prompt)
        self._stop_tokens = stop_tokens

    def accept(self, token: int, draws: int) -> None:
        """Moves on past a choice of :func:`pick_tokens`."""
        if token < 0:
            raise RuntimeError("the model's logits hold NaN or infinity, or every token is banned")
        self._draws = draws
        if self._penalties:
            self._history.append(token)

    def row(self, tokens: "array.array[int]") -> tuple[float, ...]:
        """Its row of the op's settings. Adds its history and what it suppresses to ``tokens``."""
        if (penalties := self._penalties) is None:
            return (*self._settings, self._draws, 0, 0)
        length = len(self._history)
        made = length - self._prompt_length
        suppressed = [*penalties.suppress_tokens]
        if made == 0:
            suppressed += penalties.begin_suppress_tokens
        if made < penalties.min_new_tokens or length < penalties.min_length:
            suppressed += self._stop_tokens
        tokens.extend(self._history)
        tokens.extend(suppressed)
        return (*self._settings, self._draws, length, len(suppressed))


class Choices:
    """A token and a count of draws for each row. A GPU may still be picking them."""

    def __init__(self, on_device: torch.Tensor) -> None:
        self.on_device = self._on_host = on_device
        self._copied: Any = None
        if on_device.is_cuda:
            self._on_host = on_device.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(on_device.device).record_event()

    def tolist(self) -> list[list[int]]:
        """Waits for them, and for nothing that was launched after them."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host.tolist()


class HeldLogits:
    """Stands for the row that a program's last step left on its GPU, and then for its choice."""

    OP = "opkiln::_sample_rows"

    def __init__(self, program: Program) -> None:
        self._program = program
        self.on_device: Any = self

    def pick(self, settings: torch.Tensor, tokens: torch.Tensor | None) -> "HeldLogits":
        self._program._follow(self.OP, settings, *([] if tokens is None else [tokens]))
        return self

    def tolist(self) -> list[list[int]]:
        """As that of :class:`Choices`."""
        choices: list[list[int]] = self._program._collect().tolist()
        return choices


def pick_tokens(
    samplers: Sequence[Sampler], logits: torch.Tensor | HeldLogits
) -> Choices | HeldLogits:
    """A choice from each row of float32 ``logits``, for ``accept``. It changes no sampler."""
    tokens = array.array("q")
    settings = torch.from_numpy(np.array([sampler.row(tokens) for sampler in samplers]))
    more = torch.frombuffer(tokens, dtype=torch.int64) if tokens else None
    if isinstance(logits, HeldLogits):
        return logits.pick(settings, more)
    if not (logits.is_cpu or logits.is_cuda):
        logits = logits.cpu()
    # A copy from unpinned memory has read it when it returns.
    settings = settings.to(logits.device, non_blocking=True)
    if more is not None:
        more = more.to(logits.device, non_blocking=True)
    return Choices(call(_sample_rows, logits, settings, more))
