"""What ``from_pretrained`` needs of us around its own reading of the weights."""

from pathlib import Path
from typing import Any

import torch

from opkiln._checkpoints.contents import Aqlm
from opkiln._checkpoints.formats import native
from opkiln._checkpoints.install import (
    install_activation_scales,
    install_layers,
    is_activation_scales,
)
from opkiln._checkpoints.names import CONFIG
from opkiln._checkpoints.placeholders import Placeholders
from opkiln._checkpoints.replacement import under_way
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards
from opkiln._checkpoints.skeleton import never_saved
from opkiln._checkpoints.snapshot import OpenFile
from opkiln._quant.convert import convert_layer
from opkiln._quant.experts import opened_experts, parameter_name
from opkiln._quant.layers import WeightStore
from opkiln._quant.model import Job, plan_jobs, quantize_layer
from opkiln._quant.rules import Policy, Scheme


class Opening:
    """Gives an empty model the layers of a saved one, for transformers to fill."""

    def __init__(self, model: Any, description: dict[str, Any], paths: list[Path]) -> None:
        self._folder = paths[0].parent
        settings = Settings(description, self._folder / CONFIG)
        native.check_version(settings)
        self._files = [OpenFile(path) for path in paths]
        shards = Shards(self._files, paths[0] if len(paths) == 1 else self._folder)
        modules = dict(model.named_modules(remove_duplicate=False))
        _tie_shapes(model)
        with torch.device("cpu"), opened_experts(model):
            layers = native.read_layers(shards, settings)
            install_layers(model, layers, shards.path, is_empty=True)
            for key, tensor in shards.tensors.items():
                if is_activation_scales(key, modules.get(key.rpartition(".")[0])):
                    install_activation_scales(model, key, tensor, tensor.dtype)
        _check_complete(model, set(layers), shards)
        # The files hold a tied weight once, so transformers must see it once.
        self._tied = [modules[name] for name in settings.get("tied_layers", dict, {})]
        for module in self._tied:
            vars(module)["packed"] = module._modules.pop("packed")

    def finish(self) -> None:
        for module in self._tied:
            module.packed = module.packed
        if under_way(self._folder) or not all(file.is_current() for file in self._files):
            raise CheckpointError(self._folder, "its model was replaced while it was being read")


def _tie_shapes(model: Any) -> None:
    """A tie replaces a weight, so a resize may have left that one's size stale in the config."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for target, source in model.all_tied_weights_keys.items():
        if target in own and source in own and own[target].shape != own[source].shape:
            own[target].data = torch.empty_like(own[source])


def _check_complete(model: Any, quantized: set[str], shards: Shards) -> None:
    """transformers would fill a missing tensor with random values."""
    ties = model.all_tied_weights_keys
    for target, source in list(ties.items()):
        if {target.removesuffix(".weight"), source.removesuffix(".weight")} & quantized:
            del ties[target]
    for key in dict(model.named_parameters()):
        layer, _, kind = key.rpartition(".")
        is_read = layer in quantized and kind in Aqlm._fields
        is_made = key in ties or key in never_saved(model)
        if key not in shards.tensors and not is_made and not is_read:
            raise CheckpointError(shards.path, f"{key} is missing")


class Quantizing:
    """transformers' operation on each float weight: it gets a placeholder back."""

    def __init__(self, model: Any, policy: Policy) -> None:
        self._model = model
        with opened_experts(model):
            self.jobs: dict[str, tuple[Job, Scheme]] = {
                parameter_name(f"{name}.weight", job.modules[0]): (job, job.plan)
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
        with opened_experts(self._model):
            for key, (_, scheme) in self.jobs.items():
                module = self._model.get_submodule(key.removesuffix(".weight"))
                if (store := self._placeholders.find(module)) is not None:
                    convert_layer(module, store, scheme.activations)
