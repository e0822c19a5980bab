"""Lets ``from_pretrained`` open our folders and quantize on load, and ``save_pretrained`` save."""

from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from opkiln._checkpoints.formats import native
from opkiln._checkpoints.reopening import check_opens_as_own_class
from opkiln._integrations.on_load import Opening, Quantizing
from opkiln._quant.levels import Levels
from opkiln._quant.rules import Policy, Rules, Scheme


@register_quantization_config(native.METHOD)
class TransformersConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """``from_pretrained(name, quantization_config=opkiln.TransformersConfig(bits=4))``.

    The arguments are those of :func:`opkiln.quantize_`. Each weight is quantized as it is read.
    """

    def __init__(
        self,
        bits: int = 4,
        group_size: int | None = 32,
        activations: str = "int8",
        symmetric: bool = True,
        rules: Rules | None = None,
        levels: Levels | None = None,
    ) -> None:
        scheme = Scheme(bits, group_size, activations, symmetric, levels)
        Policy(scheme, rules)
        self.quant_method = native.METHOD
        self.bits = bits
        self.group_size = group_size
        self.activations = activations
        self.symmetric = symmetric
        self.rules = rules
        self.levels = levels if isinstance(levels, str) else scheme.levels  # JSON takes no tensor.

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if "format_version" in config_dict:
            # A saved model's config says what it is, not how to make it.
            config: Any = cls.__new__(cls)
            vars(config).update(config_dict)
        else:
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def _policy(self) -> Policy:
        scheme = Scheme(self.bits, self.group_size, self.activations, self.symmetric, self.levels)
        return Policy(scheme, self.rules)


TransformersConfig.__module__ = "opkiln"


@register_quantizer(native.METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    _loading: Opening | Quantizing | None = None

    def validate_environment(self, *_args: Any, device_map: Any = None, **_options: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("device_map: opkiln's layers can't be offloaded to disk")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_options: Any
    ) -> None:
        if not self.pre_quantized:
            self._loading = Quantizing(model, self.quantization_config._policy())
        elif checkpoint_files:
            paths = list(map(Path, checkpoint_files))
            self._loading = Opening(model, self.quantization_config.to_dict(), paths)
        else:
            raise ValueError("a model that opkiln saved must be opened from its files")

    def param_needs_quantization(self, _model: Any, param_name: str, **_options: Any) -> bool:
        return isinstance(self._loading, Quantizing) and param_name in self._loading.jobs

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if isinstance(self._loading, Quantizing) and param_name in self._loading.jobs:
            return (self._loading.jobs[param_name][1].bits + 1) / 8  # A bit for the scales.
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_options: Any) -> Any:
        if self._loading is not None:
            self._loading.finish()
        self._loading = None
        model.is_quantized = False  # It forbids casts, which our layers take without harm.
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        tensors, description = native.describe(model)
        if description is None:
            return None, {}
        check_opens_as_own_class(model)
        model.config.quantization_config = TransformersConfig.from_dict(description)
        model._weight_conversions = []  # Tensors keep the names that the config knows them by.
        return tensors, {}

    def is_serializable(self, *_args: Any, **_options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # Through an adapter.

    @property
    def is_compileable(self) -> bool:
        return True


def make_quantizer() -> Any:
    """A quantizer that serves only to save a model."""
    return _Quantizer(TransformersConfig())
