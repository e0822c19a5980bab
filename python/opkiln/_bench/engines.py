"""opkiln's products, and those of PyTorch and XNNPACK, as engines to be timed."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opkiln._bench.method import Engine, Pass, copies_for, each_of
from opkiln._executorch.export import export, quiet_dependencies
from opkiln._executorch.threads import set_executorch_threads
from opkiln._ops import torch_internals
from opkiln._quant.functional import int4mv, linear
from opkiln._quant.weight import PackedWeight

_MOST_TOKENS = 4096


def _rotating(
    name: str,
    weight_bytes: int,
    make_copy: Callable[[], Any],
    multiply: Callable[[torch.Tensor, Any], torch.Tensor],
    dtype: torch.dtype = torch.float32,
) -> Engine:
    weights = [make_copy() for _ in range(copies_for(weight_bytes))]

    def prepare(x: torch.Tensor) -> Pass:
        x = x.to(dtype)
        return each_of(weights[: copies_for(weight_bytes, len(x))], lambda w: multiply(x, w))

    return Engine(name, weight_bytes, prepare)


def opkiln_linear(name: str, qw: PackedWeight, activations: str) -> Engine:
    return _rotating(
        name, qw.nbytes, lambda: copy.deepcopy(qw), lambda x, w: linear(x, w, None, activations)
    )


def _plain_int4(w: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and bfloat16 scales and zeros, as tinygemm's own quantizer chooses them."""
    groups = w.unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / 15
    codes = ((groups - low) / scale).round().flatten(1).int()
    return codes, torch.cat([scale, low + 8 * scale], -1).transpose(0, 1).contiguous().bfloat16()


def opkiln_int4mv(w: torch.Tensor, group_size: int) -> Engine:
    codes, pairs = _plain_int4(w, group_size)
    nibbles = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return _rotating(
        "opkiln int4mv",
        nibbles.nbytes + pairs.nbytes,
        lambda: (nibbles.clone(), pairs.clone()),
        lambda x, held: int4mv(x, held[0], group_size, held[1]),
        torch.bfloat16,
    )


def torch_int4(w: torch.Tensor, group_size: int) -> Engine:
    """In bfloat16, the only dtype for which PyTorch has a vectorized kernel."""
    codes, pairs = _plain_int4(w, group_size)
    packed = torch_internals.pack_int4_for_cpu(codes, 1)
    return _rotating(
        "torch int4",
        packed.nbytes + pairs.nbytes,
        lambda: (packed.clone(), pairs.clone()),
        lambda x, held: torch_internals.int4_matmul_for_cpu(x, held[0], group_size, held[1]),
        torch.bfloat16,
    )


def torch_dense(w: torch.Tensor) -> Engine:
    return _rotating("torch float32", w.nbytes, w.clone, torch.nn.functional.linear)


def xnnpack(w: torch.Tensor, group_size: int) -> Engine:
    """ExecuTorch's delegate, with int8 activations and 4-bit weights ("8da4w")."""
    set_executorch_threads(torch.get_num_threads())
    with quiet_dependencies():
        from executorch.runtime import Runtime
        from torchao import quantization as ao

    model = torch.nn.Sequential(torch.nn.Linear(w.shape[1], w.shape[0], bias=False))
    model[0].weight = torch.nn.Parameter(w.clone())
    config = ao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        weight_granularity=ao.PerGroup(group_size),
    )
    ao.quantize_(model, config)
    tokens = torch.export.Dim("tokens", min=1, max=_MOST_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "xnnpack.pte"
        export(model, (torch.randn(2, w.shape[1]),), path, dynamic_shapes=({0: tokens},))
        return _rotating(
            "XNNPACK 8da4w",
            w.numel() // 2 + w.numel() // group_size * 2,
            lambda: Runtime.get().load_program(path).load_method("forward"),
            lambda x, method: method.execute([x], clone_outputs=False)[0],
        )
