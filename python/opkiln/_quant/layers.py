"""Modules that hold a packed weight."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from opkiln._base import checks
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.requantize import quantize_merged
from opkiln._quant.view import READ_ONLY, WeightView, as_packed, caller, view_of
from opkiln._quant.weight import FORMAT_FIELDS, LAYOUT_VERSION, TENSOR_FIELDS, PackedWeight

_linear = ops.linear.default
_embedding = ops.embedding.default


class WeightStore(nn.Module):
    """A packed weight as buffers. Tied layers share one store, so a move keeps them tied."""

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self._fill(as_packed(weight, "weight"))

    def _fill(self, weight: PackedWeight) -> None:
        for name in TENSOR_FIELDS:
            tensor = getattr(weight, name)
            if tensor is not None and 1 in tensor.shape:
                # A dimension of one may have any stride, but DDP takes only the usual one.
                tensor = tensor.reshape(-1).view(tensor.shape)
            self.register_buffer(name, tensor)
        self.numbers = {name: getattr(weight, name) for name in FORMAT_FIELDS}
        after_offsets = weight._arguments()[3:]
        self._is_plain = len(after_offsets) <= 4
        self._sizes = after_offsets if self._is_plain else ()
        # Saved beside the codes, so that a state dict can't be read as another format.
        self.register_buffer("format", torch.tensor(self._format(), device=weight.device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("levels", None)  # opkiln 0.1 had none.

    def arguments(self) -> tuple[Any, ...]:
        if not self._is_plain:
            return self.weight()._arguments()
        # nn.Module's own attribute lookup would cost more than a small product does.
        held = self._buffers
        return (held["codes"], held["scales"], held["offsets"], *self._sizes)

    def weight(self) -> PackedWeight:
        tensors: dict[str, Any] = {name: self._buffers[name] for name in TENSOR_FIELDS}
        return PackedWeight(**tensors, **self.numbers)

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.numbers["out_features"], self.numbers["in_features"]

    def dequantize(self) -> torch.Tensor:
        return self.weight().dequantize()

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return call(_linear, x, bias, "float", *self.arguments())

    def _overwrite(self, values: torch.Tensor) -> None:
        """Takes the weight with an adapter merged into it."""
        self._fill(quantize_merged(values.__getitem__, self.shape).to(values.device))

    def _format(self) -> list[int]:
        usual = 2 ** (self.numbers["bits"] - 1)  # Only zero_point can be None.
        held = (self._buffers[name] is not None for name in TENSOR_FIELDS)
        present = sum(is_held << bit for bit, is_held in enumerate(held))
        return [*(usual if number is None else number for number in self.numbers.values()), present]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        # Casting a model must not round its scales a second time.
        return super()._apply(keep_dtype, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name in TENSOR_FIELDS:
                if prefix + name in destination:
                    destination[prefix + name] = _with_own_storage(destination[prefix + name])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        problems = self._mismatches(state_dict, prefix)
        if problems:
            rest[-1].extend(problems)  # load_state_dict raises these together.
            return
        # The stored dtype wins: copying float32 scales into float16 would lose them.
        for name, held in self._buffers.items():
            stored = state_dict.get(prefix + name)
            if held is not None and stored is not None and stored.dtype != held.dtype:
                self._buffers[name] = held.to(stored.dtype)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _mismatches(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        stored = state_dict.get(prefix + "format")
        if stored is None or stored.is_meta:
            return []
        names = (*FORMAT_FIELDS, "the mask of its tensors")
        found = dict(zip(names, stored.flatten().tolist(), strict=False))
        if found.get("layout") != LAYOUT_VERSION:
            return [f"{prefix}format: layout must be {LAYOUT_VERSION}, got {found.get('layout')}"]
        return [
            f"{prefix}format: {name} is {found.get(name)} in the state dict, but {own} in the model"
            for name, own in zip(names, self._format(), strict=True)
            if found.get(name) != own
        ]


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Fused layers hold parts of one storage, which safetensors won't save."""
    is_real = type(tensor) is torch.Tensor and (tensor.is_cpu or tensor.is_cuda)
    if not is_real or not tensor.is_contiguous() or is_dynamo_compiling():
        return tensor
    if tensor.numel() == 0 or tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    start = tensor.storage_offset() * tensor.element_size()
    part = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(part, 0, tensor.shape, tensor.stride())


class _PackedLayer(nn.Module):
    packed: WeightStore
    dtype = torch.float32  # That of `weight`. Casting the module changes it.
    _float_class: type[nn.Module]
    _size_names: tuple[str, str]

    def __init__(self, weight: PackedWeight) -> None:
        nn.Module.__init__(self)  # The float layer's would allocate a weight.
        self._hold(WeightStore(weight))

    @property
    def weight(self) -> Any:
        """A read-only tensor of the dequantized values, which has the packed weight's fields."""
        store: Any = self.packed
        if is_dynamo_compiling():  # The compiler drops the values if nothing reads them.
            values = store.dequantize().to(self.dtype)
            values._packed = store.weight()
            return values
        return view_of(store, store.shape, self.dtype, store._buffers["codes"].device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, WeightView) and value._packed is not None:
            self._hold(value.holder)  # As in tie_weights().
        elif caller().startswith("transformers."):  # It ties this layer to one in float.
            restore_float(self, value)
        else:
            raise RuntimeError(READ_ONLY)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if ".ModulesToSaveWrapper." in caller():  # PEFT copies the layer to train all of it.
            restore_float(self)

    def _hold(self, store: WeightStore) -> None:
        self.packed = store
        vars(self).update(zip(self._size_names, store.shape, strict=True))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def _describe(self) -> str:
        return self.packed.weight()._describe()


class QuantizedLinear(_PackedLayer, nn.Linear):  # type: ignore[override]
    """An ``nn.Linear`` on a packed weight. See :func:`opkiln.linear` for ``activations``."""

    _float_class = nn.Linear
    _size_names = ("out_features", "in_features")

    def __init__(
        self, weight: PackedWeight, bias: torch.Tensor | None = None, activations: str = "int8"
    ) -> None:
        super().__init__(weight)
        checks.check_activations(activations)
        self.activations = activations
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        packed: Any = self._modules["packed"]
        return call(_linear, input, self.bias, self.activations, *packed.arguments())

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._describe()}, activations={self.activations!r}"
        )


class QuantizedEmbedding(_PackedLayer, nn.Embedding):  # type: ignore[override]
    """An ``nn.Embedding`` on a packed weight. Casting it changes the dtype of its output."""

    _float_class = nn.Embedding
    _size_names = ("num_embeddings", "embedding_dim")
    padding_idx = max_norm = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(self, weight: PackedWeight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight)
        self.dtype = dtype

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return call(_embedding, input, self.dtype, *self.packed.arguments())

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._describe()}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # opkiln 0.1 left an embedding with a forward of its own in float, and stored it so.
        if prefix + "weight" in state_dict and type(self).forward is not QuantizedEmbedding.forward:
            restore_float(self)
            return self._load_from_state_dict(state_dict, prefix, *rest)
        return super()._load_from_state_dict(state_dict, prefix, *rest)


@functools.cache
def quantized_class(kind: Any) -> Any:
    """The quantized form of a float layer's class. A subclass's ``super()`` reaches the kernel."""
    base: Any = QuantizedEmbedding if issubclass(kind, nn.Embedding) else QuantizedLinear
    if kind is base._float_class:
        return base

    def reduce(layer: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return blank_layer, (kind,), layer.__getstate__()

    members = {"_float_class": kind, "__reduce_ex__": reduce, "__module__": "opkiln"}
    return type(f"Quantized{kind.__name__}", (kind, base), members)


def blank_layer(kind: Any) -> nn.Module:
    """Starts the unpickling of a quantized subclass, whose class has no name to import."""
    return object.__new__(quantized_class(kind))


def restore_float(layer: Any, weight: nn.Parameter | None = None) -> None:
    """Makes a quantized layer a float one in place, by default with its dequantized weight."""
    conv1d = vars(layer).pop("_conv1d_class", None)
    if weight is None:
        values = layer.packed.dequantize().to(layer.dtype)
        weight = nn.Parameter(values.T.contiguous() if conv1d else values)
    if isinstance(layer, QuantizedEmbedding):  # The class's defaults leave with it.
        for name in ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"):
            setattr(layer, name, getattr(layer, name))
    del layer.packed
    for name in ("dtype", "activations"):
        vars(layer).pop(name, None)
    layer.__class__ = conv1d or layer._float_class
    layer.weight = weight
    rebind_forward(layer)


def rebind_forward(layer: Any) -> None:
    """Follows a change of class: accelerate's device hooks call the method that they found."""
    if "_old_forward" in vars(layer):
        layer._old_forward = type(layer).forward.__get__(layer)


# Pickles name these by their paths, which never move.
QuantizedLinear.__module__ = QuantizedEmbedding.__module__ = "opkiln"
WeightStore.__module__ = blank_layer.__module__ = "opkiln._modules"
