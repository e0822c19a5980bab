"""What ``layer.weight`` gives for a quantized layer: a tensor that dequantizes when it is read."""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from opkiln._ops import torch_internals
from opkiln._ops.torch_internals import base_of, tree_map_only, version_of
from opkiln._quant.weight import PackedWeight

READ_ONLY = (
    "a quantized layer's weight is read-only. To change it, edit the float model and quantize "
    "that, or keep the layer in float with a rule of quantize_; to train it, add a LoRA adapter; "
    "for a copy that you can edit, clone() it"
)

# Attributes and methods that need no values.
_METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "layout", "stride"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_contiguous"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "is_nested", "is_quantized", "is_sparse"),
}
_ADDRESSES = {"data_ptr", "untyped_storage", "storage"}


def caller() -> str:
    """The module and name of the innermost running function that is not ours or PyTorch's.

    PEFT and transformers change weights by plain writes, and offer no hook for that. Their writes
    have a meaning that a quantized layer can keep, and anyone else's are refused.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("opkiln", "torch", "copy"):
            return f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return ""


class WeightView(nn.Parameter):
    """A read-only tensor with no memory of its own. Each op on it gets the dequantized values.

    ``holder`` is the module with the weight's tensors. It has ``dequantize``, ``_multiply`` and
    ``_overwrite``. A slice of a view is read-only too, or a write to it would be lost.
    """

    holder: Any
    # For a slice: all the values, and its part of them.
    _slice: tuple[torch.Tensor, torch.Tensor] | None = None
    _is_hf_initialized = True  # Or transformers would try to fill it with random values.

    def __new__(cls, holder: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        view: Any = torch_internals.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.holder = holder
        return view

    @property
    def _packed(self) -> PackedWeight | None:
        is_packed = not self._slice and not isinstance(self.holder, nn.Linear)  # AQLM's is not.
        return self.holder.weight() if is_packed else None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.itemsize if self._packed is None else self._packed.nbytes

    def dequantize(self) -> torch.Tensor:
        """The values as a new float32 tensor."""
        return self.float().clone() if self._slice else self.holder.dequantize()

    def narrow(self, dim: int, start: Any, length: Any) -> torch.Tensor:
        """A cut along tiles stays packed, as that of a :class:`PackedWeight` does."""
        if (packed := self._packed) is not None:
            with contextlib.suppress(TypeError, ValueError):
                store = type(self.holder)(packed.narrow(dim, start, length))
                return WeightView(store, store.shape, self.dtype, self.device)
        return super().narrow(dim, start, length)

    def __getattr__(self, name: str) -> Any:
        """Gives the packed weight's fields, such as ``bits``."""
        if name.startswith("__") or not hasattr(packed := self._packed, name):
            raise AttributeError(f"a quantized layer's weight has no attribute {name!r}")
        return getattr(packed, name)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._packed or self.clone())

    def __deepcopy__(self, _memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        is_setter = name == "__set__"
        if is_setter or name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if name == "requires_grad_" or (is_setter and name == "requires_grad"):
            if args[1] if len(args) > 1 else kwargs.get("requires_grad", True):
                raise RuntimeError(READ_ONLY)
            return None if is_setter else args[0]
        if name in _METADATA:
            return nn.Parameter.__torch_function__(function, types, args, kwargs)
        if name == "data" and is_setter and isinstance(args[0], cls):
            return None if args[1] is args[0] else args[0]._write(args[1])
        if name in ("data", "detach") and not is_setter and args:
            return args[0]
        if name in _ADDRESSES:  # The memory must last as long as the view.
            return function(vars(args[0]).setdefault("_pinned", args[0]._read()[1]))
        if function is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight, bias = named["weight"], named.get("bias")
            is_plain = bias is None or bias.shape == weight.shape[:1]  # F.linear broadcasts others.
            if isinstance(weight, cls) and not weight._slice and is_plain:
                x = tree_map_only(cls, torch.clone, named["input"])
                return weight.holder._multiply(x, bias)
        if name in ("numpy", "__array__"):
            return _as_array(function, args, kwargs)
        return _call_on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached where another tensor subclass has turned ``__torch_function__`` off."""
        if torch_internals.written_arguments(function) and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda view: view._read()[1], (args, kwargs or {}))
        return function(*args, **kwargs)

    def _read(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._slice:
            return self._slice
        with torch.inference_mode(False):  # An inference tensor doesn't count its writes.
            values = self.holder.dequantize().to(self.dtype)
        return values, values

    def _write(self, values: torch.Tensor) -> None:
        if not caller().startswith("peft."):
            raise RuntimeError(READ_ONLY)
        vars(self).pop("_pinned", None)
        self.holder._overwrite(values.detach())


def _as_array(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A write to a float weight's array changes the weight. One to this would be lost."""
    array = _call_on_values(function, args, kwargs)
    array.flags.writeable = array.flags.owndata
    return array


def _call_on_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    read: list[tuple[WeightView, torch.Tensor, int]] = []

    def unwrap(view: WeightView) -> torch.Tensor:
        whole, part = view._read()
        read.append((view, whole, version_of(whole)))
        return part

    def wrap(result: torch.Tensor) -> torch.Tensor:
        for view, whole, _ in read:
            if result is whole and not view._slice:
                return view
            if result is whole or base_of(result) is whole:
                part = WeightView(view.holder, result.shape, result.dtype, result.device)
                part._slice = (whole, result)
                return part
        return result

    args, kwargs = tree_map_only(WeightView, unwrap, (args, kwargs))
    result = function(*args, **kwargs)
    for view, whole, version in read:
        if version_of(whole) != version:
            view._write(whole)
    return tree_map_only(torch.Tensor, wrap, result)


_views: weakref.WeakValueDictionary[Any, WeightView] = weakref.WeakValueDictionary()


def view_of(holder: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> WeightView:
    """The view of ``holder``'s weight. Tied layers get the same one, as they do a parameter."""
    key = (id(holder), shape, dtype, device)
    if (view := _views.get(key)) is None:
        view = _views[key] = WeightView(holder, shape, dtype, device)
    return view


def as_packed(weight: Any, name: str) -> PackedWeight:
    """``weight`` itself, or the packed weight behind a quantized layer's ``weight``."""
    packed = getattr(weight, "_packed", weight)
    if not isinstance(packed, PackedWeight):
        raise TypeError(
            f"{name} must be a PackedWeight from quantize_weight or pack_weight, "
            f"got {type(weight).__name__}"
        )
    return packed
