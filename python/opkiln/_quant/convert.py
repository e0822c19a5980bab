"""Which float layers can be quantized, and turning one into a quantized layer in place."""

import re
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from opkiln._base import checks
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.expert_linear import ExpertLinear, QuantizedExpertLinear
from opkiln._quant.experts import is_experts, obstacle_to_experts, routers_in
from opkiln._quant.layers import (
    QuantizedEmbedding,
    QuantizedLinear,
    WeightStore,
    quantized_class,
    rebind_forward,
)

PackedLayer = QuantizedLinear | QuantizedEmbedding | QuantizedExpertLinear

_ADAPTER_PART = re.compile(r"(^|\.)(lora_[AB]|modules_to_save)\.")  # PEFT's names.
_REWRITTEN = {"RwkvBlock": ("attention.output", "feed_forward.value")}


def is_conv1d(module: nn.Module | None) -> bool:
    """Whether this is transformers' Conv1D, a linear layer that stores its weight transposed."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_matrix_layer(module: nn.Module | None) -> bool:
    is_plain = isinstance(module, nn.Linear | nn.Embedding)
    return is_plain or is_conv1d(module) or type(module) is ExpertLinear


def matrix_shape(module: Any) -> tuple[int, ...]:
    """The shape of the packed weight that this float layer would have."""
    if isinstance(module, ExpertLinear):
        return module.tall_shape
    shape = tuple(module.weight.shape)
    return shape[::-1] if is_conv1d(module) else shape


def _has_own_forward(module: nn.Module) -> bool:
    """Whether the layer's forward may bypass the kernel, or needs its weight exact."""
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return True
    kind = type(module)
    if is_conv1d(module) or kind.forward in (nn.Linear.forward, nn.Embedding.forward):
        return False
    # A scaled token embedding is large and calls the plain forward. Routers and tables of
    # positions may call it too, but they are small, and an error in them costs much.
    names = getattr(getattr(kind.forward, "__code__", None), "co_names", ())
    is_table = isinstance(module, nn.Embedding) and "Position" not in kind.__name__
    return not (is_table and {"super", "forward"} <= set(names))


def obstacle_to(module: Any) -> str | None:
    """Why this layer can't be quantized, if it can't."""
    if isinstance(module, PackedLayer | AqlmLinear):
        return "it is already quantized"
    if isinstance(module, ExpertLinear):
        return None
    if is_experts(module) and (obstacle := obstacle_to_experts(module)):
        return obstacle
    if not is_matrix_layer(module):
        return "only Linear and Embedding layers have low-bit kernels"
    if _has_own_forward(module):
        return "it has a forward of its own"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads its weight directly"
    if type(module._parameters.get("weight")) is not nn.Parameter:
        return "its weight is computed, lazy or a tensor subclass"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight"
    if module.weight.dtype not in checks.FLOATS:
        return f"the kernels don't take {module.weight.dtype}"
    for name in ("packed", "activations", "dtype"):
        if hasattr(module, name):
            return f"a quantized layer needs its attribute {name!r}"
    return None


def needed_in_float(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that the modules around them need in float, and why."""
    needed = {}
    for name, module in model.named_modules():
        if _ADAPTER_PART.search(name):
            needed[module] = "it is part of an adapter"
        needed |= dict.fromkeys(routers_in(module), "it routes tokens to experts")
        for part in _REWRITTEN.get(type(module).__name__, ()):
            needed[module.get_submodule(part)] = "the model's forward writes to its weight"
    return needed


def convert_layer(module: Any, store: WeightStore, activations: str) -> None:
    """Makes a float layer a quantized one in place, so its hooks and references to it carry on."""
    kind: Any = type(module)
    dtype = module.weight.dtype
    del module.weight
    if is_conv1d(module):
        module._conv1d_class, kind = kind, nn.Linear
    module.__class__ = QuantizedExpertLinear if kind is ExpertLinear else quantized_class(kind)
    module.dtype = dtype
    if not isinstance(module, nn.Embedding):
        module.activations = activations
    module._hold(store)
    rebind_forward(module)
