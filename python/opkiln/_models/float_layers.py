"""The layers that a quantized model leaves in float, as a fused decoder runs them on a CPU.

An output layer in float is most of what a small model reads for each token. Checkpoints store it
in 16 bits, so it goes back to those wherever no value changes.
"""

from typing import Any

import torch
from torch import nn

from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.weight import fits_exactly

_dense_linear = ops._dense_linear.default


def _narrowed(weight: torch.Tensor) -> torch.Tensor:
    weight = weight.detach().contiguous()
    if weight.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            if fits_exactly(weight, dtype):
                return weight.to(dtype)
    return weight


class _Linear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = None if bias is None else nn.Buffer(bias.detach())

    def forward(self, x: torch.Tensor) -> Any:
        return call(_dense_linear, x, self.weight, self.bias)


class _Embedding(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(_narrowed(weight))
        self.dtype = weight.dtype

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows = torch.embedding(self.weight, tokens)
        return rows if rows.dtype == self.dtype else rows.to(self.dtype)


def _is_plain(layer: Any, kind: type[nn.Linear | nn.Embedding]) -> bool:
    """A subclass may compute something else."""
    return type(layer) is kind and layer.weight.is_cpu


def alone(layer: Any) -> Any:
    """What runs a linear layer that is joined to no other."""
    return _Linear(_narrowed(layer.weight), layer.bias) if _is_plain(layer, nn.Linear) else layer


def embedding_and_head(embedding: Any, head: Any) -> tuple[Any, Any]:
    """What runs the first layer and the last. If they are tied, there is still one copy."""
    if not _is_plain(embedding, nn.Embedding):
        return embedding, alone(head)
    table = _Embedding(embedding.weight)
    if _is_plain(head, nn.Linear) and head.weight.is_set_to(embedding.weight):
        return table, _Linear(table.weight, head.bias)
    return table, alone(head)
