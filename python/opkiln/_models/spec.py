"""A decoder-only model as plain data. A family makes one, and the blocks are built from it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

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
class LongRope:
    """The frequencies of a text of up to ``length`` tokens, and those of a longer one."""

    length: int
    short: torch.Tensor
    long: torch.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Rotation:
    """RoPE. With P frequencies, it pairs a head's features d and P + d, and leaves any others."""

    frequencies: torch.Tensor  # float32: each pair's angle per position.
    gain: float = 1.0
    long_rope: LongRope | None = None  # With this, the decoder overwrites the frequencies.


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
    norms_values: bool = False  # With that eps, and no gains.
    sinks: torch.Tensor | None = None  # For each head, one more score, whose value is zero.
    soft_cap: float | None = None  # Of the scores.
    # With (a, b), a query is multiplied by 1 + a * log(1 + position // b).
    query_growth: tuple[float, int] | None = None
    # An earlier one with the same window, whose keys and values it reads: qkv gives only queries.
    shares: "Attention | None" = None


@dataclasses.dataclass(frozen=True, eq=False)
class GatedAttention(Attention):
    """In ``qkv`` a gate follows each head's query. Its sigmoid multiplies that head's result."""


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution:
    """A causal, depthwise convolution over a sequence's last few tokens."""

    weight: torch.Tensor  # [channels, tokens], of which the last is the token's own.
    bias: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ShortConv:
    """``output(c * convolution(b * x))``, where ``input`` gives b, c and x side by side."""

    input: nn.Module
    convolution: Convolution
    output: nn.Module


@dataclasses.dataclass(frozen=True, eq=False)
class GatedDelta:
    """Gated DeltaNet: linear attention, whose state is one matrix for each head."""

    qkv: nn.Module
    convolution: Convolution  # Of the queries, keys and values, before a SiLU.
    gate: nn.Module  # Its SiLU multiplies each head's result, after that head's norm.
    beta_and_dt: list[nn.Module]  # Before a sigmoid, and before dt_bias and a softplus.
    output: nn.Module
    key_heads: int  # Neighbouring heads share a query and a key.
    key_size: int
    decay_rates: torch.Tensor  # A token multiplies a head's state by exp(-rate * dt).
    dt_bias: torch.Tensor
    norm: Norm


@dataclasses.dataclass(frozen=True, eq=False)
class Mlp:
    """``down(activation(gate(x)) * up(x))``."""

    gate_and_up: list[nn.Module]
    down: nn.Module
    activation: Literal["silu", "gelu_tanh"]


@dataclasses.dataclass(frozen=True, eq=False)
class Router:
    """It chooses the ``top_k`` greatest of ``x @ weight.T + bias``, and gives each a share."""

    weight: torch.Tensor
    top_k: int
    scoring: Literal["softmax", "softmax_of_chosen", "sigmoid"]
    bias: torch.Tensor | None = None
    expert_scales: torch.Tensor | None = None  # Each multiplies its expert's share.


@dataclasses.dataclass(frozen=True)
class ClampedGate:
    """``gate * sigmoid(slope * gate) * (up + 1)``, of clamped values that alternate in a row."""

    slope: float
    limit: float


@dataclasses.dataclass(frozen=True, eq=False)
class Experts:
    """The sum of the chosen experts' MLPs, each times its share, and of a shared one's."""

    router: Router
    gate_and_up: nn.Module  # These two are of experts that quantize_ has converted.
    down: nn.Module
    activation: Literal["silu", "gelu_tanh"] | ClampedGate
    biases: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None)  # A row for each expert.
    shared: Mlp | None = None
    shared_gate: Router | None = None  # Of one row. Without it, the shared one's share is 1.


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertsBesideMlp:
    """The sum of an MLP and a mixture. Each has norms on both sides, and the router its own."""

    mlp: Mlp
    mlp_norms: tuple[Norm, Norm]
    experts: Experts
    expert_norms: tuple[Norm, Norm]
    router_norm: Norm


@dataclasses.dataclass(frozen=True, eq=False)
class Custom:
    """``output(function(y))``, where ``y`` is the results of ``inputs``, side by side."""

    inputs: list[nn.Module]
    function: Callable[[Any], Any]  # Of declared ops, and of each token alone.
    output: nn.Module


@dataclasses.dataclass(frozen=True, eq=False)
class LayerInputs:
    """Each layer's input is its columns of ``embedding(tokens) + norm(projection(first x))``."""

    embedding: nn.Module
    embedding_scale: float
    projection: nn.Module
    norm: Norm  # Of one layer's columns.


@dataclasses.dataclass(frozen=True, eq=False)
class LayerGate:
    """``output(activation(gate(x)) * the layer's input)``."""

    gate: nn.Module
    output: nn.Module
    activation: Literal["silu", "gelu_tanh"]
    layer: int


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """``residual_scale * x + scale * post_norm(mixer(norm(x)))``. A layer is two of these."""

    norm: Norm | None
    mixer: (
        Attention | ShortConv | GatedDelta | Mlp | Experts | ExpertsBesideMlp | Custom | LayerGate
    )
    post_norm: Norm | None = None
    scale: float = 1.0
    residual_scale: float = 1.0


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
    logit_cap: float | None = None  # A logit x becomes cap * tanh(x / cap).
    layer_inputs: LayerInputs | None = None
    cache_dtype: torch.dtype = torch.float16  # Or int8. It is the user's choice, not a family's.
    target: str | None = None  # The type of device that it is exported for.

    @property
    def runs_on(self) -> str:
        """The type of device that its graph should suit."""
        return self.target or self.device.type
