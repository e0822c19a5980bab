"""A spec stands for transformers' own forward, so whatever has changed that forbids fusing."""

import itertools
import re
from typing import Any

from torch import nn

from opkiln._base.checks import FLOATS
from opkiln._models.spec import NotFusable
from opkiln._quant.experts import QuantizedExperts

# These are recorded as they are, or checked by their family.
_LAYERS = re.compile(
    r"(_proj(_\w+|ection)?|\.w[123]|lm_head|embed_tokens(_per_layer)?|(input|expert)_gate"
    r"|router\.proj)(\.|$)"
)
_PLAIN = (nn.Conv1d, nn.Dropout, nn.ModuleList, nn.SiLU)
_ATTENTION_KERNELS = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d")


def check_unmodified(model: Any, is_registered: bool) -> None:
    """A user's family also answers for torch's own modules, and for those beside its class."""
    own = ("torch.nn.modules.", type(model).__module__) if is_registered else ()
    for name, module in itertools.islice(model.named_modules(), 1, None):
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        # transformers' own stay in place once it has returned hidden states, and are then idle.
        if "forward" in vars(module) or not all(map(_is_from_transformers, hooks)):
            raise NotFusable(f"its {name} has a hook or a patched forward")
        if drops_values(module):
            raise NotFusable(f"its {name} drops values, as the model is in training mode")
        kind = module._float_class if isinstance(module, QuantizedExperts) else type(module)
        is_known = _is_from_transformers(kind) or kind in _PLAIN
        is_known = is_known or kind.__module__.startswith(own)
        if not is_known and not _LAYERS.search(name):
            raise NotFusable(f"its {name} is a {type(module).__name__}")
    if "forward" in vars(model):
        raise NotFusable("its forward is patched")
    if not _ATTENTION_KERNELS.fullmatch(kernel := model.config._attn_implementation or "eager"):
        raise NotFusable(f"its attention is {kernel!r}")
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        places = " and ".join(sorted(map(str, devices)))
        raise NotFusable(f"it is on {places}, not on the CPU or on one CUDA device")
    if model.dtype not in FLOATS:
        raise NotFusable(f"its dtype is {model.dtype}")


def drops_values(module: nn.Module) -> bool:
    chance = module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")
    return module.training and bool(chance)


def _is_from_transformers(item: Any) -> bool:
    return (getattr(item, "__module__", None) or "").startswith("transformers.")
