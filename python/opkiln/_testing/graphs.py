"""Checks of an op under tracing: opcheck, torch.compile and ExecuTorch."""

import tempfile
import types
from pathlib import Path
from typing import Any

import torch

from opkiln._executorch.export import export
from opkiln._executorch.program import load_program
from opkiln._ops import registry, torch_internals
from opkiln._testing.call import Call, Results, dense
from opkiln._testing.gradients import requiring_grad
from opkiln._testing.kernels import Inapplicable, Subject


def _eager(call: Call) -> Results:
    return call.apply(call.op.packet.default, call.copies())


def check_opcheck(subject: Subject) -> str:
    values = subject.call.copies()
    requiring_grad(subject.call, values)
    with torch.enable_grad():
        torch.library.opcheck(subject.call.op.packet.default, tuple(values.values()))
    return "schema, fake kernel and autograd registration"


def check_compile(subject: Subject) -> str:
    call, overload = subject.call, subject.call.op.packet.default

    def calls_op(*values: Any) -> Any:
        return overload(*values)

    # Dynamo limits how often one code object is compiled, so each check gets a new one.
    code = calls_op.__code__.replace()
    fresh = types.FunctionType(code, globals(), closure=calls_op.__closure__)
    compiled = torch.compile(fresh, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch_internals.capturing_dynamic_shapes():
        subject.tolerance.check(call.apply(compiled, call.copies()), _eager(call))
    return "one graph, with dynamic shapes"


class _Module(torch.nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = self._call.values_with(tensors)
        values |= {arg.name: values[arg.name].clone() for arg in self._call.op.mutated}
        return tuple(self._call.apply(self._call.op.packet.default, values).values())


def check_executorch(subject: Subject) -> str:
    try:
        registry.register_with_executorch()
    except ImportError as error:
        raise Inapplicable(str(error)) from None
    call = subject.call
    tensors = [dense(*item) for item in call.tensors]
    expected = _eager(call)
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        path = Path(folder) / "op.pte"
        export(_Module(call), tensors, path, partitioners=[])
        outputs = load_program(path)(*tensors)
        subject.tolerance.check(dict(zip(expected, outputs, strict=True)), expected)
    return "a .pte matches eager"
