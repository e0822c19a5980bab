"""Adds a model family to the fused path. docs/families.md is the guide."""

from opkiln._models.families import register
from opkiln._models.families.llama import spec_of as like_llama
from opkiln._models.families.parts import (
    attention,
    experts,
    layers,
    mlp,
    norm,
    rotation,
    router,
    spec,
)
from opkiln._models.spec import (
    Attention,
    Block,
    Custom,
    Experts,
    Mlp,
    Norm,
    NotFusable,
    Rotation,
    Router,
    Spec,
)

__all__ = [
    "Attention",
    "Block",
    "Custom",
    "Experts",
    "Mlp",
    "Norm",
    "NotFusable",
    "Rotation",
    "Router",
    "Spec",
    "attention",
    "experts",
    "layers",
    "like_llama",
    "mlp",
    "norm",
    "register",
    "rotation",
    "router",
    "spec",
]
