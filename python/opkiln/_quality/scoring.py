"""Perplexity, KL divergence and top-1 agreement over windows of a text."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import torch
from tqdm.auto import tqdm

_ROWS_AT_ONCE = 8  # Of logits, so that the passes over them stay in cache.


class Window(NamedTuple):
    """A stretch of text that the model reads from an empty context."""

    inputs: list[int]
    targets: list[int]  # The token after each of the last inputs.


class Score(NamedTuple):
    perplexity: float
    kl_divergence: float
    top1_agreement: float


def windows_of(ids: Sequence[int], context: int, prefix: Sequence[int] = ()) -> list[Window]:
    """Every token but the first is a target once. Each window starts with ``prefix``."""
    step = context - len(prefix)
    pieces = (list(ids[first : first + step + 1]) for first in range(0, len(ids) - 1, step))
    return [Window([*prefix, *piece[:-1]], piece[1:]) for piece in pieces]


def check_room(windows: Sequence[Window], vocabulary: int) -> None:
    needed = sum(len(window.targets) for window in windows) * vocabulary * torch.float16.itemsize
    folder = tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"the float model's predictions take {needed / 1e9:.1f} GB, but {folder} has "
            f"{free / 1e9:.1f} GB free; score fewer tokens, or set TMPDIR"
        )


class Reference:
    """The float model's predictions, kept in a file so that it runs once and can leave memory."""

    def __init__(self, windows: Sequence[Window], file: IO[bytes]) -> None:
        self._windows = windows
        self._file = file
        self.tokens = sum(len(window.targets) for window in windows)

    def record(self, model: Any) -> Score:
        """Fills the file, and gives the float model's own score."""
        loss = 0.0
        for log_probs, targets in self._predictions(model):
            loss -= float(log_probs.gather(1, targets).sum())
            # With the likeliest token at zero, float16 is finest where the probability is.
            # The rounding adds under 1e-6 to a divergence.
            shifted = log_probs - log_probs.amax(dim=1, keepdim=True)
            self._file.write(shifted.half().cpu().numpy().data)
        return Score(self._perplexity(loss), 0.0, 1.0)

    def score(self, model: Any) -> Score:
        self._file.seek(0)
        loss = divergence = agreed = 0.0
        for log_probs, targets in self._predictions(model):
            data = bytearray(self._file.read(log_probs.numel() * torch.float16.itemsize))
            stored = torch.frombuffer(data, dtype=torch.float16).view(log_probs.shape)
            expected = stored.to(log_probs.device, torch.float32).log_softmax(dim=1)
            loss -= float(log_probs.gather(1, targets).sum())
            divergence += float((expected.exp() * (expected - log_probs)).sum())
            choices = log_probs.argmax(dim=1, keepdim=True).cpu()
            agreed += float((stored.gather(1, choices) == 0).sum())
        return Score(
            self._perplexity(loss), max(divergence / self.tokens, 0.0), agreed / self.tokens
        )

    def _perplexity(self, loss: float) -> float:
        return math.exp(min(loss / self.tokens, 700))

    def _predictions(self, model: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Log probabilities ``[rows, vocabulary]``, and the true next tokens ``[rows, 1]``."""
        for window in tqdm(self._windows, desc="Scoring", unit="window", leave=False, disable=None):
            inputs = torch.tensor([window.inputs], device=model.device)
            targets = torch.tensor(window.targets, device=model.device)[:, None]
            with torch.inference_mode():
                logits = model(inputs, use_cache=False).logits[0, -len(targets) :]
            for rows, wanted in zip(
                logits.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True
            ):
                log_probs = rows.float().log_softmax(dim=1)
                if log_probs[:, 0].isnan().any():
                    raise ValueError("its logits hold NaN or infinity")
                # A model may rule tokens out, and minus infinity would make the sums NaN.
                yield log_probs.clamp_(min=-1e4), wanted
