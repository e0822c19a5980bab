"""Builds a transformers model from a checkpoint's contents, one layer at a time."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from opkiln._checkpoints.contents import Aqlm, Contents, Dense, Layer, Packed
from opkiln._checkpoints.placeholders import Placeholders
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.convert import convert_layer, is_conv1d, obstacle_to
from opkiln._quant.layers import WeightStore
from opkiln._quant.model import (
    Report,
    plan_jobs,
    quantize_layers,
)
from opkiln._quant.rules import Policy, Scheme
from opkiln._quant.weight import PackedWeight, fits_exactly, row_blocks

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_OLDER_KEYS = ("rope_theta", "rope_scaling", "torch_dtype")
_LOWER_CASE_VALUES = {"dtype", "torch_dtype", "hidden_act", "hidden_activation"}


def make_config(settings: Settings) -> Any:
    model_type = settings.get("model_type", str)
    known = {name.lower(): name for name in transformers.CONFIG_MAPPING}
    if model_type not in known:
        raise settings.error(
            f"model_type is {model_type!r}, which transformers {transformers.__version__} lacks "
            "(a checkpoint's own code is never run)"
        )
    kind = transformers.CONFIG_MAPPING[known[model_type]]
    # transformers would pass over a key in another letter case, and use its default.
    spellings = {name.lower(): name for name in (*dir(kind), *_OLDER_KEYS)}
    values = {
        key if hasattr(kind, key) else spellings.get(key.lower(), key): value
        for key, value in settings.values.items()
        if key.lower() not in _QUANTIZATION_KEYS
    }
    values["model_type"] = known[model_type]
    for key in _LOWER_CASE_VALUES & values.keys():
        if isinstance(values[key], str):
            values[key] = settings.get(key, str)
    with _blaming(settings):
        return kind.from_dict(values)


@contextlib.contextmanager
def _blaming(settings: Settings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bad value can raise anything from a model's constructor.
        raise settings.error(f"transformers refuses it: {error}") from error


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bar would count placeholders, and we raise what its report only mentions."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    previous = logging.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous)


def _skeleton(contents: Contents) -> Any:
    """The model without memory behind it, to check the checkpoint against."""
    count = len(contents.layers) + len(contents.dense)
    for settings in (contents.config, contents.config.section("text_config")):
        for key in ("num_hidden_layers", "n_layer", "num_layers"):
            if isinstance(depth := settings.values.get(key), int) and depth > max(count, 256):
                raise settings.error(f"{key} is {depth}, but there are only {count} tensors")
    config = make_config(contents.config)
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    with _blaming(contents.config), quiet_transformers(), torch.device("meta"):
        if getattr(named, "config_class", None) is type(config):
            return named(config)  # type: ignore[misc]
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def _choose_dtype(tensors: Iterable[Dense]) -> torch.dtype:
    """float32, unless that would double the size of matrices that are stored in 16 bits."""
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point]
    dtypes = {tensor.dtype for tensor in floats if len(tensor.shape) in (2, 3)}
    if len(dtypes) != 1 or (narrow := dtypes.pop()).itemsize != 2:
        return torch.float32
    others = (tensor.read() for tensor in floats if tensor.dtype != narrow)
    return narrow if all(fits_exactly(tensor, narrow) for tensor in others) else torch.float32


def _read_as(tensor: Dense, dtype: torch.dtype) -> torch.Tensor:
    if len(tensor.shape) < 2 or not tensor.dtype.is_floating_point:
        return tensor.read()
    result = torch.empty(tensor.shape, dtype=dtype)
    for rows in row_blocks(tensor.shape[0], math.prod(tensor.shape[1:])):
        result[rows] = tensor.read(rows)
    return result


def _same_values(first: Layer | Dense, second: Layer | Dense) -> bool:
    if isinstance(first, Packed) and isinstance(second, Packed):
        return first.weight._equals(second.weight)
    if isinstance(first, Packed | Aqlm) or isinstance(second, Packed | Aqlm):
        return False
    blocks = row_blocks(first.shape[0], math.prod(first.shape[1:]))
    return first.shape == second.shape and all(
        torch.equal(first.read(rows), second.read(rows)) for rows in blocks
    )


class Builder:
    def __init__(
        self, contents: Contents, dtype: torch.dtype | None, policy: Policy | None
    ) -> None:
        """With a ``policy``, layers that are stored in float are quantized as they are read."""
        self._contents = contents
        self._policy = policy
        self._skeleton = _skeleton(contents)
        self._expected = self._skeleton.state_dict()
        self._modules = dict(self._skeleton.named_modules(remove_duplicate=False))
        self._dtype = dtype or contents.dtype or _choose_dtype(self._staying_dense())
        self._placeholders: Placeholders[str] = Placeholders()
        self._items: dict[str, Layer | Dense] = {
            **contents.dense,
            **{f"{name}.weight": layer for name, layer in contents.layers.items()},
        }

    def build(self) -> tuple[Any, Report | None]:
        self._settle_ties()
        self._check_sizes()
        model = self._load()
        self._install_layers(model)
        report = None
        if self._policy is not None:
            report = quantize_layers(model, self._policy, self._reader_of)
        filled: dict[str, nn.Parameter] = {}
        for module in model.modules():
            if (key := self._placeholders.find(module)) is not None:
                if key not in filled:
                    filled[key] = nn.Parameter(self._dense_weight(key, module))
                module.weight = filled[key]
        if self._contents.generation is not None:
            with _blaming(self._contents.generation), quiet_transformers():
                values = self._contents.generation.values
                model.generation_config = transformers.GenerationConfig.from_dict(values)
        return model, report

    def _staying_dense(self) -> list[Dense]:
        jobs = (
            [] if self._policy is None else plan_jobs(self._skeleton, self._policy, is_empty=True)
        )
        leaving = {f"{n}.weight" for job in jobs if isinstance(job.plan, Scheme) for n in job.names}
        return [t for key, t in self._contents.dense.items() if self._own_name(key) not in leaving]

    def _error(self, key: str, cause: str) -> CheckpointError:
        stored = self._contents.dense.get(key)
        return CheckpointError(self._contents.path if stored is None else stored.path, cause)

    def _own_name(self, key: str) -> str:
        """Some checkpoints, such as GPT-2's, hold the base model alone."""
        prefixed = f"{self._skeleton.base_model_prefix}.{key}"
        return prefixed if prefixed.rpartition(".")[0] in self._modules else key

    def _module_of(self, key: str) -> nn.Module | None:
        return self._modules.get(self._own_name(key).rpartition(".")[0])

    def _shape_of(self, key: str) -> tuple[int, ...]:
        item = self._items[key]
        is_turned = isinstance(item, Packed | Aqlm) and is_conv1d(self._module_of(key))
        return item.shape[::-1] if is_turned else item.shape

    def _settle_ties(self) -> None:
        """A checkpoint may hold both ends of a tie, and then they may differ."""
        keys = {self._own_name(key): key for key in self._items}
        self._untied = set()
        for target, source in self._skeleton.all_tied_weights_keys.items():
            if target in keys and source in keys:
                kept, repeat = self._items[keys[source]], self._items[keys[target]]
                if not _same_values(kept, repeat):
                    self._untied.add(keys[target])
                elif isinstance(kept, Packed) and isinstance(repeat, Packed):
                    self._items[keys[target]] = repeat._replace(weight=kept.weight)
                    self._untied.add(keys[target])  # They share a store, but not activations.
                else:
                    del self._items[keys[target]]

    def _check_sizes(self) -> None:
        """transformers allocates whatever is missing or misshapen, however large, so ask first."""
        for key, item in self._items.items():
            expected = self._expected.get(self._own_name(key))
            wants_floats = expected is not None and expected.is_floating_point()
            if isinstance(item, Packed | Aqlm):
                if expected is None and re.search(r"\bexperts\b", key):
                    raise self._error(key, f"{key}: quantized mixtures of experts aren't supported")
            elif wants_floats and not item.dtype.is_floating_point:
                raise self._error(key, f"{key} is {item.dtype}, but the config names no scheme")
            if expected is not None and expected.shape != self._shape_of(key):
                raise self._mismatch(key, self._shape_of(key), expected.shape)
        supplied = sum(math.prod(item.shape) for item in self._items.values())
        if sum(weight.numel() for weight in self._skeleton.parameters()) > supplied:
            present = {self._own_name(key) for key in self._items}
            self._check_none_missing(set(dict(self._skeleton.named_parameters())) - present)

    def _mismatch(self, key: str, found: Any, expected: Any) -> CheckpointError:
        config = self._contents.config.path.name
        cause = f"{key} has shape {list(found)}, but {config} calls for {list(expected)}"
        return self._error(key, cause)

    def _check_none_missing(self, missing: set[str]) -> None:
        if missing:
            more = f", with {len(missing) - 1} more tensors" if len(missing) > 1 else ""
            raise CheckpointError(self._contents.path, f"{min(missing)} is missing{more}")

    def _state_dict(self) -> dict[str, torch.Tensor]:
        state = {}
        for key, item in self._items.items():
            module = self._module_of(key)
            is_matrix = isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
            if isinstance(item, Packed | Aqlm) or (is_matrix and key.endswith(".weight")):
                shape, fill = self._shape_of(key), int(key in self._untied)
                state[key] = self._placeholders.make(key, shape, self._dtype, fill=fill)
                continue
            tensor = _read_as(item, self._dtype)
            # AutoGPTQ writes a bias of zeros for layers that have none.
            is_stray = is_matrix and self._own_name(key) not in self._expected
            if not (is_stray and key.endswith(".bias") and not tensor.any()):
                state[key] = tensor
        return state

    def _load(self) -> Any:
        state = self._state_dict()
        with quiet_transformers():
            model, found = type(self._skeleton).from_pretrained(
                None,
                config=self._skeleton.config,
                state_dict=state,
                dtype=self._dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        for mismatch in sorted(found["mismatched_keys"]):
            raise self._mismatch(*mismatch)
        self._check_none_missing(set(found["missing_keys"]))
        # Another head or a vision tower may go unused, but no part of this model may.
        patterns = {re.sub(r"\d+", "0", name) for name in self._expected}
        for key in sorted(found["unexpected_keys"]):
            is_in_layer = isinstance(self._module_of(key), nn.Linear | nn.Embedding)
            if is_in_layer or re.sub(r"\d+", "0", key) in patterns:
                config = self._contents.config.path.name
                raise self._error(key, f"it holds {key}, for which {config} has no place")
        return model

    def _install_layers(self, model: Any) -> None:
        stores: dict[PackedWeight, WeightStore] = {}
        unplaced = {f"{name}.weight" for name in self._contents.layers}
        for name, module in list(model.named_modules()):
            key = self._placeholders.find(module)
            layer = None if key is None else self._items[key]
            unplaced.discard(key or "")
            if isinstance(layer, Packed) and obstacle_to(module) is None:
                if layer.weight not in stores:
                    stores[layer.weight] = WeightStore(layer.weight)
                convert_layer(module, stores[layer.weight], layer.activations)
            elif isinstance(layer, Aqlm):
                if isinstance(module, nn.Embedding) or obstacle_to(module) is not None:
                    raise self._error(name, f"{name} is no plain linear layer, as AQLM needs")
                model.set_submodule(name, AqlmLinear(*layer, module.bias).eval())
        for key in sorted(unplaced):
            raise self._error(key, f"{key} is quantized, but is no layer of {type(model).__name__}")

    def _reader_of(self, module: nn.Module) -> Any:
        key = self._placeholders.find(module)
        item = None if key is None else self._items[key]
        return None if item is None or isinstance(item, Packed | Aqlm) else item.read

    def _dense_weight(self, key: str, module: nn.Module) -> torch.Tensor:
        item = self._items[key]
        assert not isinstance(item, Aqlm)  # _install_layers placed or refused each one.
        if not isinstance(item, Packed):
            return _read_as(item, self._dtype)
        # A layer with a forward of its own, such as learned positions, gets the values in float.
        values = item.weight.dequantize().to(self._dtype)
        return values.T.contiguous() if is_conv1d(module) else values
