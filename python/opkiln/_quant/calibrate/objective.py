"""How far a model's output is from the float model's."""

import dataclasses
from typing import Any

import torch
from torch import nn

from opkiln._quant.calibrate.examples import Example, is_language_model, tensors_in

_LIKELIEST = 128  # Tokens kept of each prediction. The others count as one.
_ROWS_AT_ONCE = 64


def float_outputs(example: Example, output: Any) -> list[torch.Tensor]:
    """As matrices."""
    tensors = (it for it in tensors_in(output) if it.is_floating_point() and it.numel())
    return [example.rows_of(torch.atleast_1d(it)) for it in tensors]


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The loss is the mean of each output's relative squared error."""

    tensors: list[torch.Tensor]

    def loss(self, example: Example, output: Any) -> torch.Tensor:
        losses = [
            (found - wanted).square().sum() / wanted.square().sum()
            for found, wanted in zip(float_outputs(example, output), self.tensors, strict=False)
            if found.shape == wanted.shape and wanted.any() and wanted.isfinite().all()
        ]
        return torch.stack(losses).mean() if losses else torch.zeros(())


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The loss is the KL divergence."""

    tokens: torch.Tensor
    chances: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor) -> "Predictions":
        parts = logits.split(_ROWS_AT_ONCE)
        count = min(_LIKELIEST, parts[0].shape[1])
        tops = [part.softmax(dim=1).topk(count, sorted=False) for part in parts]
        return cls(torch.cat([it.indices for it in tops]), torch.cat([it.values for it in tops]))

    def loss(self, example: Example, output: Any) -> torch.Tensor:
        found = example.rows_of(output.logits).softmax(dim=1).gather(1, self.tokens)
        p, q = (
            torch.cat([it, (1 - it.sum(dim=1, keepdim=True)).clamp(min=1e-5)], 1).clamp(min=1e-30)
            for it in (self.chances, found)
        )
        return (p * (p.log() - q.log())).sum(dim=1).mean()


Target = Outputs | Predictions


def random_loss(
    model: nn.Module, example: Example, output: Any, generator: torch.Generator
) -> torch.Tensor:
    """Its gradient's square is on average the curvature of the losses above."""
    if is_language_model(model):
        logs = example.rows_of(output.logits).log_softmax(dim=1)
        draws = torch.rand(len(logs), 1, generator=generator).to(logs.device)
        tokens = torch.searchsorted(logs.detach().exp().cumsum_(dim=1), draws)
        return logs.gather(1, tokens.clamp_(max=logs.shape[1] - 1)).sum()
    loss = torch.zeros(())
    for y in float_outputs(example, output):
        if 0 < (size := float(y.detach().norm())) < torch.inf:
            loss = loss + (y * torch.randn(y.shape, generator=generator).to(y.device)).sum() / size
    return loss
