"""A LoRA update that stays apart from its layer, so that no rounding can erase it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

_PEFT_LINEAR = ("peft.tuners.lora.layer", "Linear")


class Update(NamedTuple):
    """The matrix ``up @ down``."""

    up: torch.Tensor  # [outputs, rank], with the adapter's scale.
    down: torch.Tensor  # [rank, inputs]


class AdaptedLinear(nn.Module):
    """A linear layer plus an update, for inference."""

    def __init__(self, base: nn.Module, update: Update) -> None:
        super().__init__()
        self.base = base
        self.up, self.down = (nn.Parameter(it, requires_grad=False) for it in update)
        self.out_features, self.in_features = len(self.up), self.down.shape[1]

    @property
    def weight(self) -> torch.Tensor:
        """For models that read it: the sum."""
        base: Any = self.base.weight
        update = (self.up @ self.down).to(base.dtype)
        return base + (update if isinstance(self.base, nn.Linear) else update.T)

    @property
    def bias(self) -> Any:
        return self.base.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        update = F.linear(F.linear(x.to(self.down.dtype), self.down), self.up)
        return self.base(x) + update.to(x.dtype)


def attach_updates(model: Any, updates: Mapping[str, Update]) -> None:
    """They take the model's dtype, since transformers reads that from its first parameter."""
    dtype = model.dtype
    for name, (up, down) in updates.items():
        update = Update(up.to(dtype), down.to(dtype))
        model.set_submodule(name, AdaptedLinear(model.get_submodule(name), update).eval())


def detach_peft_updates(model: Any) -> tuple[Any, dict[str, Update]]:
    """Takes PEFT's plain LoRA layers out of ``model``. Its other kinds stay as they are."""
    if hasattr(model, "get_base_model"):
        config = model.active_peft_config
        # The others change generate's inputs too.
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            return model, {}
        model = model.get_base_model()
    updates = {}
    for name, layer in list(model.named_modules()):
        is_lora = (type(layer).__module__, type(layer).__name__) == _PEFT_LINEAR
        if not is_lora or layer.lora_variant or any(layer.lora_bias.values()) or layer.merged:
            continue
        model.set_submodule(name, layer.base_layer)
        active = [it for it in layer.active_adapters if it in layer.lora_A]
        if active and not layer.disable_adapters:
            ups = [layer.lora_B[it].weight.detach() * layer.scaling[it] for it in active]
            downs = [layer.lora_A[it].weight.detach() for it in active]
            updates[name] = Update(torch.cat(ups, 1), torch.cat(downs))
    return model, updates
