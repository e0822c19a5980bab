"""Modules that hold a packed weight."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from opkiln._base import checks
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.weight import FORMAT_FIELDS, LAYOUT_VERSION, TENSOR_FIELDS, PackedWeight

_linear = ops.linear.default
_embedding = ops.embedding.default


class WeightStore(nn.Module):
    """A packed weight as buffers. Tied layers share one store, so a move keeps them tied."""

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"weight must be a PackedWeight, got {type(weight).__name__}")
        for name in TENSOR_FIELDS:
            self.register_buffer(name, getattr(weight, name))
        self.numbers = {name: getattr(weight, name) for name in FORMAT_FIELDS}
        after_offsets = weight._arguments()[3:]
        self._is_plain = len(after_offsets) <= 4
        self._sizes = after_offsets if self._is_plain else ()
        # Saved beside the codes, so that a state dict can't be read as another format.
        self.register_buffer("format", torch.tensor(self._format(), device=weight.device))

    def arguments(self) -> tuple[Any, ...]:
        if not self._is_plain:
            return self.weight()._arguments()
        # nn.Module's own attribute lookup would cost more than a small product does.
        held = self._buffers
        return (held["codes"], held["scales"], held["offsets"], *self._sizes)

    def weight(self) -> PackedWeight:
        tensors: dict[str, Any] = {name: self._buffers[name] for name in TENSOR_FIELDS}
        return PackedWeight(**tensors, **self.numbers)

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


class _PackedLayer(nn.Module):
    packed: WeightStore

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self.packed = WeightStore(weight)

    @property
    def weight(self) -> PackedWeight:
        return self.packed.weight()

    def _describe(self) -> str:
        weight = self.weight
        return f"bits={weight.bits}, group_size={weight.group_size}"


class QuantizedLinear(_PackedLayer):
    """``nn.Linear`` on a packed weight. See :func:`opkiln.linear` for ``activations``."""

    bias: nn.Parameter | None

    def __init__(
        self, weight: PackedWeight, bias: torch.Tensor | None = None, activations: str = "int8"
    ) -> None:
        super().__init__(weight)
        checks.check_activations(activations)
        self.out_features, self.in_features = weight.shape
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


class QuantizedEmbedding(_PackedLayer):
    """``nn.Embedding`` on a packed weight. Casting the module changes the dtype of its output."""

    def __init__(self, weight: PackedWeight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.dtype = dtype

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return call(_embedding, input, self.dtype, *self.packed.arguments())

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._describe()}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)


# Pickles name classes by these paths, which never move.
QuantizedLinear.__module__ = QuantizedEmbedding.__module__ = "opkiln"
WeightStore.__module__ = "opkiln._modules"
