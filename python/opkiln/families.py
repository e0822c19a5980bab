"""Adds a model family to the fused path. docs/families.md is the guide."""

from opkiln._models.families import register
from opkiln._models.families.llama import spec_of as like_llama
from opkiln._models.families.parts import attention, layers, mlp, norm, rotation, spec
from opkiln._models.spec import Attention, Block, Custom, Mlp, Norm, NotFusable, Rotation, Spec

__all__ = [
    "Attention",
    "Block",
    "Custom",
    "Mlp",
    "Norm",
    "NotFusable",
    "Rotation",
    "Spec",
    "attention",
    "layers",
    "like_llama",
    "mlp",
    "norm",
    "register",
    "rotation",
    "spec",
]
