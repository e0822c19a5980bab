"""The AQLM product, as a function and as a module."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from opkiln._base import checks
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.view import view_of

_aqlm_linear = ops.aqlm_linear.default
_CODE_DTYPES = (torch.int8, torch.uint8, torch.int16)


def aqlm_linear(
    input: torch.Tensor,
    codes: torch.Tensor,
    codebooks: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """``input @ w.T + bias`` for an AQLM weight, in the dtype of ``input``.

    Each ``o`` by ``g`` block of ``w`` is its row's scale times a sum of one entry from each of
    ``C`` codebooks. Gradients flow to ``input`` and ``bias``.

    Args:
        input: ``[..., K]``.
        codes: ``[N / o, K / g, C]``, as checkpoints store it: int8 or uint8 up to 8 bits, int16
            up to 16. A code counts modulo ``2 ** bits``, so -1 is the last entry.
        codebooks: ``[C, 2 ** bits, o, g]``.
        scales: ``[N / o, 1, 1, 1]``.
        bias: ``[N]``.
    """
    return call(_aqlm_linear, input, codes, codebooks, scales, bias)


def check_layer(
    codes: torch.Tensor, codebooks: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
) -> None:
    """Finds what the op would, when a model is loaded rather than when it first runs."""
    checks.check_tensor("codes", codes, _CODE_DTYPES, 3)
    checks.check_tensor("codebooks", codebooks, checks.FLOATS, 4)
    checks.check_tensor("scales", scales, checks.FLOATS, 4)
    books, entries, out_group, _ = codebooks.shape
    if codes.shape[2] != books or scales.shape != (codes.shape[0], 1, 1, 1):
        raise ValueError(
            "codes, codebooks and scales must have shapes [N / o, K / g, C], [C, 2 ** bits, o, g] "
            f"and [N / o, 1, 1, 1], got {list(codes.shape)}, {list(codebooks.shape)} and "
            f"{list(scales.shape)}"
        )
    most = 256 ** codes.element_size()
    if entries.bit_count() != 1 or entries > most:
        raise ValueError(
            f"codebooks must each have a power of two of entries, at most {most} for codes of "
            f"{codes.dtype}, got {entries}"
        )
    if bias is not None:
        checks.check_tensor("bias", bias, checks.FLOATS, 1)
        if len(bias) != len(codes) * out_group:
            raise ValueError(
                f"bias must have the {len(codes) * out_group} values that codes and codebooks "
                f"give, got {len(bias)}"
            )


def _as_parameter(tensor: torch.Tensor, trainable: bool = False) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, trainable)


class AqlmLinear(nn.Linear):
    """An ``nn.Linear`` on the tensors of :func:`aqlm_linear`, which it holds without copying.

    Its state dict is that of the ``aqlm`` package's ``QuantizedLinear``.
    """

    def __init__(
        self,
        codes: torch.Tensor,
        codebooks: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a weight.
        check_layer(codes, codebooks, scales, bias)
        self.out_features = codes.shape[0] * codebooks.shape[2]
        self.in_features = codes.shape[1] * codebooks.shape[3]
        self.codebooks = _as_parameter(codebooks)
        self.codes = _as_parameter(codes)
        self.scales = _as_parameter(scales)
        self.register_parameter(
            "bias", None if bias is None else _as_parameter(bias, bias.requires_grad)
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return call(_aqlm_linear, input, self.codes, self.codebooks, self.scales, self.bias)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A read-only tensor of the dequantized values."""
        if is_dynamo_compiling():
            return self.dequantize().to(self.scales.dtype)
        shape = (self.out_features, self.in_features)
        return view_of(self, shape, self.scales.dtype, self.scales.device)

    def dequantize(self) -> torch.Tensor:
        """The weight as float32 ``[N, K]``."""
        books, codes = self.codebooks.detach().float(), self.codes.long() % self.codebooks.shape[1]
        blocks: Any = sum(book[codes[..., index]] for index, book in enumerate(books))
        scaled = blocks * self.scales.detach().float()
        return scaled.transpose(1, 2).reshape(self.out_features, self.in_features).clone()

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return call(_aqlm_linear, x, self.codes, self.codebooks, self.scales, bias)

    def _overwrite(self, _values: torch.Tensor) -> None:
        raise RuntimeError("an adapter can't be merged into an AQLM layer; keep it unmerged")

    def extra_repr(self) -> str:
        books, entries, _, in_group = self.codebooks.shape
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={books}x{entries.bit_length() - 1}g{in_group}"
        )


# Pickles name the class by this path, so it must be the public one.
AqlmLinear.__module__ = "opkiln"
