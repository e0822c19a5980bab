"""Lets transformers place weights that it must not hold in float.

It is handed a placeholder: a tensor of the right shape over a single value. It renames, ties and
checks that like any weight, and the placeholder's address then shows which layers received it.
"""

from typing import Any, Generic, TypeVar

import torch
from torch import nn

_Item = TypeVar("_Item")


class Placeholders(Generic[_Item]):
    def __init__(self) -> None:
        self._held: dict[int, tuple[torch.Tensor, _Item]] = {}

    def make(
        self, item: _Item, shape: Any, dtype: torch.dtype, device: Any = None, fill: int = 0
    ) -> torch.Tensor:
        """transformers ties two weights only if they are equal, so ``fill`` can keep them apart."""
        value = torch.full((), fill, dtype=dtype, device=device)
        self._held[value.data_ptr()] = (value, item)
        return value.expand(*shape)

    def items(self) -> set[_Item]:
        return {item for _, item in self._held.values()}

    def find(self, module: nn.Module) -> _Item | None:
        """What this module's weight stands for."""
        weight = module._parameters.get("weight")
        return None if weight is None else self._held.get(weight.data_ptr(), (None, None))[1]
