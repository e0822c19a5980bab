"""An activation function with AWQ's scales."""

import torch
from torch import nn


class ScaledActivation(nn.Module):
    """Divides an activation's output by what AWQ multiplied the next layer's columns by."""

    def __init__(self, act: nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act = act
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.act(x) / self.scales


# Pickles name the class by this path, which never moves.
ScaledActivation.__module__ = "opkiln._modules"
