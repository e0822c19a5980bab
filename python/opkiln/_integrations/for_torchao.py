"""A config for torchao's own ``quantize_``."""

import dataclasses
import warnings

from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from opkiln._quant.rules import Scheme
from opkiln._quantizing import quantize_


@dataclasses.dataclass(frozen=True)
class TorchaoConfig(Scheme, AOBaseConfig):  # type: ignore[misc]
    """``torchao.quantization.quantize_(model, opkiln.TorchaoConfig(bits=4))``.

    The settings are those of :func:`opkiln.quantize_`; torchao chooses the layers.
    """


@register_quantize_module_handler(TorchaoConfig)  # type: ignore[untyped-decorator]
def _transform(
    module: nn.Module, config: TorchaoConfig, *, parameter_name: str = "weight"
) -> nn.Module:
    if parameter_name != "weight":
        raise ValueError(f"opkiln quantizes only a layer's weight, not its {parameter_name}")
    for layer in quantize_(module, **dataclasses.asdict(config)):
        if not layer.quantized:
            warnings.warn(f"opkiln: a {layer.kind} was {layer.detail}", stacklevel=2)
    return module


TorchaoConfig.__module__ = "opkiln"
