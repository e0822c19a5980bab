"""A model with no memory behind it, to check a checkpoint against."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from opkiln._checkpoints.config import make_empty_model
from opkiln._checkpoints.contents import Contents, Layer, Stored
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._quant.convert import is_conv1d
from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.experts import open_experts

# Older releases of transformers stored these constants, which models now compute.
_CONSTANTS = re.compile(
    r"\b((attn|attention|crossattention)\.(bias|masked_bias|causal_mask)|inv_freq|_float_tensor)$"
)


def never_saved(model: Any) -> Iterable[str]:
    """Parameters that the model computes and doesn't store, such as Marian's positions."""
    return model._keys_to_ignore_on_save or ()


def depths_in(config: Settings) -> Iterator[tuple[str, int]]:
    """Each count of layers, with its key. Even an empty model takes time for each layer."""
    for settings in (config, config.section("text_config")):
        for key in ("num_hidden_layers", "n_layer", "num_layers"):
            if isinstance(depth := settings.raw(key), int):
                yield key, depth


class Skeleton:
    def __init__(self, contents: Contents) -> None:
        count = len(contents.layers) + len(contents.dense)
        for key, depth in depths_in(contents.config):
            if depth > max(count, 256):
                raise contents.config.error(f"{key} is {depth}, but there are only {count} tensors")
        self._contents = contents
        self.model = make_empty_model(contents.config)
        open_experts(self.model)
        self.tensors = self.model.state_dict()
        self.modules = dict(self.model.named_modules(remove_duplicate=False))

    def own_name(self, key: str) -> str:
        """The model's name for a stored tensor. GPT-2's checkpoint holds only the base model."""
        prefixed = f"{self.model.base_model_prefix}.{key}"
        return prefixed if prefixed.rpartition(".")[0] in self.modules else key

    def module_of(self, key: str) -> nn.Module | None:
        return self.modules.get(self.own_name(key).rpartition(".")[0])

    def shape_of(self, key: str, stored: Stored) -> tuple[int, ...]:
        """The shape of ``stored`` as the model would hold it in float."""
        module = self.module_of(key)
        if isinstance(module, ExpertLinear) and stored.shape == module.tall_shape:
            return tuple(module.weight.shape)
        is_turned = isinstance(stored, Layer) and is_conv1d(module)
        return stored.shape[::-1] if is_turned else stored.shape

    def error(self, key: str, cause: str) -> CheckpointError:
        stored = self._contents.dense.get(key)
        return CheckpointError(self._contents.path if stored is None else stored.path, cause)

    def check_before_loading(self, tensors: Mapping[str, Stored]) -> None:
        """Checks sizes first, since transformers allocates what is missing, however large."""
        for key, stored in tensors.items():
            expected = self.tensors.get(self.own_name(key))
            wants_floats = expected is not None and expected.is_floating_point()
            if isinstance(stored, Layer):
                if expected is None and re.search(r"\bexperts\b", key):
                    raise self.error(key, f"{key} is quantized, but fits no expert of the model")
            elif wants_floats and not stored.dtype.is_floating_point:
                raise self.error(key, f"{key} is {stored.dtype}, but the config names no scheme")
            if expected is not None and expected.shape != self.shape_of(key, stored):
                raise self._mismatch(key, self.shape_of(key, stored), expected.shape)
        supplied = sum(math.prod(stored.shape) for stored in tensors.values())
        if sum(weight.numel() for weight in self.model.parameters()) > supplied:
            present = {*map(self.own_name, tensors), *never_saved(self.model)}
            self._check_none_missing(dict(self.model.named_parameters()).keys() - present)

    def check_after_loading(self, found: Mapping[str, Any]) -> None:
        """Raises what transformers' loading info only mentions."""
        for mismatch in sorted(found["mismatched_keys"]):
            raise self._mismatch(*mismatch)
        self._check_none_missing(found["missing_keys"])
        for key in sorted(found["unexpected_keys"]):
            if not _CONSTANTS.search(key) and not self._is_of_another_task(key):
                config = self._contents.config.path.name
                raise self.error(key, f"it holds {key}, for which {config} has no place")

    def _is_of_another_task(self, key: str) -> bool:
        """An encoder's checkpoint, such as BERT's, also has the heads that it was trained with."""
        is_head = re.search(r"\b(pooler|seq_relationship|sop_classifier)\.", key)
        is_outside = not any(
            name.partition(".")[0] in module._modules
            for name in (key, self.own_name(key))
            for module in (self.model, self.model.base_model)
        )
        return not self.model.can_generate() and bool(is_head or is_outside)

    def _mismatch(self, key: str, found: Any, expected: Any) -> CheckpointError:
        config = self._contents.config.path.name
        cause = f"{key} has shape {list(found)}, but {config} calls for {list(expected)}"
        return self.error(key, cause)

    def _check_none_missing(self, keys: Iterable[str]) -> None:
        if missing := sorted(keys):
            more = f", with {len(missing) - 1} more tensors" if len(missing) > 1 else ""
            raise CheckpointError(self._contents.path, f"{missing[0]} is missing{more}")
