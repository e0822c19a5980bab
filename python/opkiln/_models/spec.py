"""A decoder-only model as plain data. A family makes one, and the blocks are built from it."""

import dataclasses
from typing import Literal

import torch
from torch import nn


class NotFusable(Exception):
    """Its message says why, as a clause about the model: "it has ..."."""


@dataclasses.dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm."""

    weight: torch.Tensor
    eps: float


@dataclasses.dataclass(frozen=True, eq=False)
class Rotation:
    """RoPE, which pairs each feature of a head's first half with one of its second."""

    frequencies: torch.Tensor  # float32: each pair's angle per position.
    gain: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """Causal, grouped-query attention. A projection is any module of declared ops."""

    qkv: list[nn.Module]  # Their outputs, side by side, are the queries, keys and values.
    output: nn.Module
    heads: int
    key_heads: int
    head_size: int
    scale: float
    rotation: Rotation
    window: int | None = None
    head_norms: tuple[Norm, Norm] | None = None  # Of each query and key, with one eps.


@dataclasses.dataclass(frozen=True, eq=False)
class Mlp:
    """``down(activation(gate(x)) * up(x))``."""

    gate_and_up: list[nn.Module]
    down: nn.Module
    activation: Literal["silu", "gelu_tanh"]


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """``x + scale * post_norm(mixer(norm(x)))``. A transformer's layer is two of these."""

    norm: Norm
    mixer: Attention | Mlp
    post_norm: Norm | None = None
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    embedding: nn.Module  # Only its table is read.
    blocks: list[Block]
    norm: Norm
    head: nn.Module
    vocabulary_size: int
    dtype: torch.dtype  # Of the activations.
    device: torch.device
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
