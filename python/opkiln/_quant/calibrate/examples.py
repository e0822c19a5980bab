"""Example inputs, in the forms in which users have them."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from opkiln._base import checks

MAX_EXAMPLES = 512  # Each takes two threads.
LESSON_TOKENS = 256  # Of each window, for the passes that keep activations for a gradient.
MODEL_ERRORS = (TypeError, RuntimeError, IndexError, AttributeError)  # What a bad call raises.


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, it.name) for it in dataclasses.fields(value)])


def is_language_model(model: Any) -> bool:
    generates = getattr(model, "can_generate", lambda: False)()
    return generates and not model.config.is_encoder_decoder


@dataclasses.dataclass(frozen=True)
class Example:
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_text: bool = False  # Then its one argument is token ids.

    def run(self, model: nn.Module, device: torch.device) -> Any:
        def copied(value: Any) -> Any:  # A model may write to its input.
            return value.detach().to(device, copy=True) if torch.is_tensor(value) else value

        kwargs = {name: copied(value) for name, value in self.kwargs.items()}
        if "use_cache" in inspect.signature(model.forward).parameters:
            kwargs.setdefault("use_cache", False)
        return model(*map(copied, self.args), **kwargs)

    def shortened(self, tokens: int) -> "Example":
        return Example((self.args[0][:, :tokens],), {}, True) if self.is_text else self

    def rows_of(self, x: torch.Tensor) -> torch.Tensor:
        """A layer's input or output as a float32 matrix, without the rows of padding."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == x.shape[:-1]:
            return x[mask.to(x.device) != 0].float()
        return x.reshape(-1, x.shape[-1]).float()

    def ends_of(self, x: torch.Tensor) -> torch.Tensor | None:
        """Which of ``rows_of(x)`` start a sequence and which end one, as ``[2, sequences]``."""
        if x.dim() != 3 or x.shape[1] < 2:
            return None
        lengths = torch.full(x.shape[:1], x.shape[1], device=x.device)
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == x.shape[:-1]:
            lengths = mask.to(x.device).count_nonzero(dim=1)
        lengths = lengths[lengths > 0]
        stops = lengths.cumsum(dim=0)
        return torch.stack([stops - lengths, stops - 1])


def examples_of(model: nn.Module, data: Any) -> list[Example]:
    if isinstance(data, torch.Tensor | Mapping) or _is_one_call(model, data):
        data = [data]
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise TypeError(
            f'calibration must be example inputs, text, a Path or "self", got {type(data).__name__}'
        )
    items = list(itertools.islice(data, MAX_EXAMPLES + 1))
    if len(items) > MAX_EXAMPLES:
        raise ValueError(
            f"calibration holds over {MAX_EXAMPLES} examples: pass fewer, or join them in batches"
        )
    examples = []
    for index, item in enumerate(items):
        tensors = list(tensors_in(item))
        if not all(checks.all_finite(it) for it in tensors if it.is_floating_point()):
            raise ValueError(f"calibration: example {index} holds NaN or infinity")
        if not tensors or any(it.numel() for it in tensors):
            examples += _calls(model, item)
    if not examples:
        raise ValueError("calibration is empty")
    return examples


def _is_one_call(model: nn.Module, data: Any) -> bool:
    """Whether this is a tuple of arguments, and not of examples, as ``Tensor.split`` gives."""
    if not isinstance(data, tuple) or any(isinstance(it, tuple | Mapping) for it in data):
        return False
    parameters = inspect.signature(model.forward).parameters.values()
    named = [it for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    return sum(it.default is it.empty for it in named) > 1


def _calls(model: nn.Module, item: Any) -> list[Example]:
    if isinstance(item, Mapping):
        return [Example((), dict(item))]
    if is_language_model(model):
        if isinstance(item, list) and item and all(isinstance(it, int) for it in item):
            item = torch.tensor(item)
        if torch.is_tensor(item) and item.dim() in (1, 2) and not item.is_floating_point():
            rows = torch.atleast_2d(item)
            return [Example((part,), {}, True) for part in rows.chunk(32)]
    return [Example(tuple(item) if isinstance(item, tuple | list) else (item,), {})]
