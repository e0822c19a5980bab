"""A quantized weight under calibration, with the way back to its float values."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.layers import QuantizedLinear, WeightStore
from opkiln._quant.model import Reader
from opkiln._quant.rules import Scheme
from opkiln._quant.weight import PackedWeight, quantize_rows, tile_groups

SMOOTHED = "smoothed"


@dataclasses.dataclass(eq=False)
class Layer:
    modules: list[Any]  # Several if they are tied.
    names: list[str]
    scheme: Scheme
    read: Reader  # Rows of the float weight, [N, K].
    float_twins: dict[nn.Module, nn.Module]  # Each module as it was, without its weight.
    notes: list[str] = dataclasses.field(default_factory=list)  # For the report.

    @property
    def name(self) -> str:
        return self.names[0] or "the model"

    @property
    def linears(self) -> list[Any]:
        return [module for module in self.modules if isinstance(module, QuantizedLinear)]

    @property
    def is_of_experts(self) -> bool:
        return isinstance(self.modules[0], ExpertLinear)

    @property
    def is_tied_to_embedding(self) -> bool:
        return 0 < len(self.linears) < len(self.modules)

    @property
    def weight(self) -> PackedWeight:
        return self.modules[0].packed.weight()

    def hold(self, weight: PackedWeight) -> None:
        store = WeightStore(weight.to(self.weight.device))
        for module in self.modules:
            module._hold(store)

    def round_plainly(self, scheme: Scheme) -> None:
        self.hold(quantize_rows(self.read, self.weight.shape, *scheme.rounding))

    def scale_rows(self, factors: torch.Tensor) -> None:
        weight, tiled = self.weight, tile_groups(factors[:, None])
        scaled: dict[str, Any] = {
            name: (values * tiled).to(values.dtype)
            for name in ("scales", "offsets")
            if (values := getattr(weight, name)) is not None
        }
        self.hold(dataclasses.replace(weight, **scaled))


def is_norm(module: nn.Module) -> bool:
    """Whether this is a LayerNorm, an RMSNorm or the like, with a gain for each feature."""
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1 and "norm" in type(module).__name__.lower()


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")  # accelerate puts one there.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
