"""Lets ``from_pretrained`` open our folders and quantize on load, and ``save_pretrained`` save."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from opkiln._checkpoints.contents import Aqlm
from opkiln._checkpoints.formats import native
from opkiln._checkpoints.placeholders import Placeholders
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.convert import convert_layer, is_conv1d, obstacle_to
from opkiln._quant.layers import WeightStore
from opkiln._quant.model import (
    Job,
    plan_jobs,
    quantize_layer,
)
from opkiln._quant.rules import Policy, Rules, Scheme
from opkiln._quant.weight import PackedWeight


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
    ) -> None:
        Policy(Scheme(bits, group_size, activations, symmetric), rules)
        self.quant_method = native.METHOD
        self.bits = bits
        self.group_size = group_size
        self.activations = activations
        self.symmetric = symmetric
        self.rules = rules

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
        scheme = Scheme(self.bits, self.group_size, self.activations, self.symmetric)
        return Policy(scheme, self.rules)


TransformersConfig.__module__ = "opkiln"


class _Opening:
    """Gives an empty model the layers of a saved one, for transformers to fill."""

    def __init__(self, model: Any, config: TransformersConfig, files: list[str] | None) -> None:
        if not files:
            raise ValueError("a model that opkiln saved must be opened from its files")
        folder = Path(files[0]).parent
        settings = Settings(config.to_dict(), folder / "config.json")
        native.check_version(settings)
        shards = Shards(
            [Path(file) for file in files], Path(files[0]) if len(files) == 1 else folder
        )
        with torch.device("cpu"):
            layers = native.read_layers(shards, settings)
        modules = dict(model.named_modules(remove_duplicate=False))
        stores: dict[PackedWeight, WeightStore] = {}
        self._tied: list[tuple[nn.Module, WeightStore]] = []
        for name, layer in layers.items():
            module = modules.get(name)
            if module is None or obstacle_to(module) is not None:
                raise CheckpointError(shards.path, f"{name} is no layer of {type(model).__name__}")
            shape = module.weight.shape[::-1] if is_conv1d(module) else module.weight.shape
            if shape != layer.shape:
                cause = f"{name} has shape {list(layer.shape)}, but config.json calls for"
                raise CheckpointError(shards.path, f"{cause} {list(shape)}")
            if isinstance(layer, Aqlm):
                empty = (tensor.to("meta") for tensor in layer)
                model.set_submodule(name, AqlmLinear(*empty, module.bias))  # type: ignore[call-arg]
                continue
            is_tied = layer.weight in stores
            store = stores.setdefault(layer.weight, WeightStore(layer.weight.to("meta")))
            convert_layer(module, store, layer.activations)
            if is_tied:  # The files hold it once, so transformers must see it once.
                vars(module)["packed"] = module._modules.pop("packed")
                self._tied.append((module, store))

        ties = model.all_tied_weights_keys
        for target, source in list(ties.items()):
            if {target.removesuffix(".weight"), source.removesuffix(".weight")} & layers.keys():
                del ties[target]
        # transformers would fill a missing tensor with random values.
        owned = tuple(f"{name}.{part}" for name in layers for part in ("packed.", *Aqlm._fields))
        for name in dict(model.named_parameters()):
            if name not in shards.tensors and name not in ties and not name.startswith(owned):
                raise CheckpointError(shards.path, f"{name} is missing")

    def finish(self) -> None:
        for module, store in self._tied:
            module.packed = store


class _Quantizing:
    """transformers' operation on each float weight: it gets a placeholder back."""

    def __init__(self, model: Any, policy: Policy) -> None:
        self.jobs: dict[str, tuple[Job, Scheme]] = {
            f"{name}.weight": (job, job.plan)
            for job in plan_jobs(model, policy, is_empty=True)
            if isinstance(job.plan, Scheme)
            for name in job.names
        }
        self._placeholders: Placeholders[WeightStore] = Placeholders()
        self._made: dict[str, WeightStore] = {}

    def convert(self, tensors: dict[str, Any], **_context: Any) -> dict[str, torch.Tensor]:
        results = {}
        for key, value in tensors.items():
            weight = results[key] = value[0] if isinstance(value, list) else value
            if key not in self.jobs:
                continue
            job, scheme = self.jobs[key]
            if weight.shape != (expected := job.modules[0].weight.shape):
                raise ValueError(f"{key} has shape {list(weight.shape)}, not {list(expected)}")
            store = WeightStore(quantize_layer(job, scheme, weight))
            # A checkpoint may hold both ends of a tie, and then they may differ.
            first = self._made.setdefault(job.names[0], store)
            differs = first is not store and not first.weight()._equals(store.weight())
            results[key] = self._placeholders.make(
                store if differs else first, weight.shape, weight.dtype, weight.device, differs
            )
        return results

    def finish(self) -> None:
        for job, scheme in self.jobs.values():
            for module in job.modules:
                if (store := self._placeholders.find(module)) is not None:
                    convert_layer(module, store, scheme.activations)


@register_quantizer(native.METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    _loading: _Opening | _Quantizing | None = None

    def validate_environment(self, *_args: Any, device_map: Any = None, **_options: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("device_map: opkiln's layers can't be offloaded to disk")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_options: Any
    ) -> None:
        if self.pre_quantized:
            self._loading = _Opening(model, self.quantization_config, checkpoint_files)
        else:
            self._loading = _Quantizing(model, self.quantization_config._policy())

    def param_needs_quantization(self, _model: Any, param_name: str, **_options: Any) -> bool:
        return isinstance(self._loading, _Quantizing) and param_name in self._loading.jobs

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if isinstance(self._loading, _Quantizing) and param_name in self._loading.jobs:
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
        tensors, description = native.describe(model)
        if description is None:
            return None, {}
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
