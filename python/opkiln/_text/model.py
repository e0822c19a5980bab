"""All that it takes to generate text, from whichever source."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from opkiln._models.decoder import Decoder
from opkiln._quant.model import Report
from opkiln._text.codec import Codec
from opkiln._text.penalties import Penalties


@dataclasses.dataclass(frozen=True)
class TextModel:
    name: str  # For messages.
    decoder: Decoder
    codec: Codec | None
    stop_tokens: list[int]
    stop_strings: list[str]
    penalties: Penalties
    sources: Sequence[Path] = ()  # The checkpoint and adapters, which an export must spare.
    report: Report | None = None
    # Of a fused model on the CPU: the decoder that it would have on CUDA, on the same weights.
    for_cuda: Callable[[], Decoder] | None = None

    def check_prompt(self, ids: Sequence[int]) -> None:
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) >= self.decoder.context:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, but the context limit is "
                f"{self.decoder.context}, which must also hold the answer"
            )
