"""The loop that makes tokens, for a decoder in PyTorch or in ExecuTorch."""

import dataclasses
import time
from collections.abc import Callable, Collection
from typing import Protocol

import torch

from opkiln._text.codec import Codec
from opkiln._text.penalties import Penalties
from opkiln._text.sampling import Sampler, Sampling


class Stepper(Protocol):
    context: int

    def step(self, tokens: list[int], position: int) -> torch.Tensor: ...


@dataclasses.dataclass
class Generation:
    """Prefill ends with the first new token. Each later one, or a stop token, is a decode step."""

    prompt: list[int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str | None = None
    stop_reason: str = "length"  # Or "stop", or "context".
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_steps: int = 0

    @property
    def decode_rate(self) -> float:
        return self.decode_steps / self.decode_seconds if self.decode_steps else 0.0

    def summary(self) -> str:
        text = f"prefill {len(self.prompt)} tokens at "
        text += f"{len(self.prompt) / self.prefill_seconds:.1f} tokens/s"
        if self.decode_steps:
            text += f", decode {self.decode_steps} at {self.decode_rate:.1f} tokens/s"
        return text


def check_prompt(prompt: list[int], context: int) -> None:
    if not prompt:
        raise ValueError("the prompt is empty")
    if len(prompt) >= context:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens, but the context limit is {context}, "
            "which must also hold the answer"
        )


def generate(
    decoder: Stepper,
    prompt: list[int],
    max_new_tokens: int,
    sampler: Sampler | None = None,
    stop_tokens: Collection[int] = (),
    codec: Codec | None = None,
    write: Callable[[str], object] = lambda _: None,
) -> Generation:
    """``write`` gets the text as it comes, or the ids if there is no codec."""
    check_prompt(prompt, decoder.context)
    sampler = sampler or Sampler(Sampling(), Penalties(), prompt)
    stream = codec.stream() if codec else None
    result = Generation(prompt)
    pieces: list[str] = []

    start = time.perf_counter()
    token = sampler(decoder.step(prompt, 0).cpu())
    result.prefill_seconds = time.perf_counter() - start
    while token not in stop_tokens:
        result.tokens.append(token)
        pieces.append(stream.push(token) if stream else f"{',' if pieces else ''}{token}")
        write(pieces[-1])
        length = len(prompt) + len(result.tokens)
        if len(result.tokens) >= max_new_tokens:
            break
        if length == decoder.context:
            result.stop_reason = "context"
            break
        start = time.perf_counter()
        token = sampler(decoder.step([token], length - 1).cpu())
        result.decode_seconds += time.perf_counter() - start
        result.decode_steps += 1
    else:
        result.stop_reason = "stop"
    if stream:
        pieces.append(stream.finish())
        write(pieces[-1])
        result.text = "".join(pieces)
    return result
