"""Tries a new program against the module that it came from."""

import dataclasses
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opkiln._executorch.failures import line_of_op, missing_op
from opkiln._executorch.needs import find_needs
from opkiln._executorch.program import Program
from opkiln._executorch.saving import save_program
from opkiln._ops import torch_internals

# Of an output's norm. They are for a wrong program, and leave room for any order of sums.
_FLOAT32_TOLERANCE = 1e-3
_ROUNDING_TOLERANCE = 0.1  # With 16-bit floats or quantization, a last bit grows layer by layer.
_ABSOLUTE_TOLERANCE = 1e-5
_NOISE = 1e-4
_REMEDY = "\n  Nothing was written. check=False writes the program untried."


@dataclasses.dataclass
class Trial:
    module: torch.nn.Module
    inputs: tuple[Any, ...]
    exported: ExportedProgram
    smallest_shapes: list[list[int]]
    mutated_buffers: Sequence[str]
    has_other_delegates: bool

    def run(self, serialized: Any, path: Path) -> None:
        """Raises ValueError if the program fails, or its outputs are not the module's."""
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            trial_path = Path(folder) / "trial.pte"
            save_program(serialized, trial_path)
            if obstacle := self._try(trial_path, serialized.exported_program()):
                warnings.warn(f"{path} was not tried: {obstacle}", stacklevel=4)

    def _try(self, path: Path, lowered: ExportedProgram) -> str | None:
        """Returns why this machine can't try the program, if it can't."""
        missing = [need for need in find_needs(path) if not need.is_registered]
        for need in missing:
            if need.name.startswith("aten::"):
                name = need.name.partition(".")[0]
                raise ValueError(missing_op(self.exported, name, lowered) + _REMEDY)
        if missing:
            return f"this process lacks {missing[0].name}; {missing[0].remedy}"
        try:
            expected = self._eager(self.inputs)
        except Exception as error:
            return f"the module itself fails on example_inputs: {error}"
        try:
            found = _outputs_of(path, self.inputs)
        except (RuntimeError, TypeError, ValueError) as error:
            cause = str(error).replace(str(path), "it")
            place = line_of_op(lowered, cause)
            raise ValueError(f"ExecuTorch can't run the program: {cause}{place}{_REMEDY}") from None
        if fault := self._compare(self.inputs, found, expected):
            raise ValueError(f"the program does not match the module: {fault}{_REMEDY}")
        self._try_smallest(path)
        return None

    def _try_smallest(self, path: Path) -> None:
        """Export takes a dynamic size to be 2 or more, and silently drops a branch for 1."""
        leaves, layout = torch_internals.tree_flatten(self.inputs)
        cut = [
            leaf[tuple(map(slice, shape))].contiguous() if shape else leaf
            for leaf, shape in zip(leaves, self.smallest_shapes, strict=True)
        ]
        shapes = [list(it.shape) for it in cut if torch.is_tensor(it)]
        if shapes == [list(it.shape) for it in leaves if torch.is_tensor(it)]:
            return
        inputs = torch_internals.tree_unflatten(cut, layout)
        try:
            expected, found = self._eager(inputs), _outputs_of(path, inputs)
        except Exception:
            return  # A part of the examples may be no valid input, and an error misleads nobody.
        if fault := self._compare(inputs, found, expected):
            raise ValueError(
                f"the program does not match the module for inputs of shapes {shapes}: {fault}\n"
                f"  If the module treats a size of 1 apart, give its Dim min=2.{_REMEDY}"
            )

    def _eager(self, inputs: tuple[Any, ...], seed: int = 0) -> list[Any]:
        """The module's outputs. Its buffers, the inputs and torch's generator stay as they were."""
        saved = {name: self.module.get_buffer(name).clone() for name in self.mutated_buffers}
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                outputs = self.module(
                    *torch_internals.tree_map_only(torch.Tensor, torch.clone, inputs)
                )
            return [_own_copy(it) for it in torch_internals.tree_leaves(outputs)]
        finally:
            for name, value in saved.items():
                self.module.get_buffer(name).copy_(value)

    def _compare(
        self, inputs: tuple[Any, ...], found: list[Any], expected: list[Any]
    ) -> str | None:
        if len(found) < len(expected):
            return f"it has {len(found)} outputs, not {len(expected)}"
        found = found[len(found) - len(expected) :]  # The inputs that it writes to come first.
        tolerance = _ROUNDING_TOLERANCE if self._rounds() else _FLOAT32_TOLERANCE
        shaken: list[list[Any]] = []
        for index, (got, want) in enumerate(zip(found, expected, strict=True)):
            if fault := _difference(got, want, tolerance):
                # An output that hangs on a tie or on chance differs between the module's own runs.
                shaken = shaken or [self._eager(_shake(inputs, seed), seed) for seed in (1, 2)]
                if not any(_difference(it[index], want, tolerance) for it in shaken):
                    return f"output {index} {fault}"
        return None

    def _rounds(self) -> bool:
        nodes = self.exported.graph.nodes
        values = torch_internals.tree_leaves([node.meta.get("val") for node in nodes])
        namespaces = {getattr(node.target, "namespace", "") for node in nodes}
        return (
            self.has_other_delegates
            or bool(namespaces & {"opkiln", "quantized_decomposed", "torchao"})
            or any(getattr(it, "dtype", 0) in (torch.float16, torch.bfloat16) for it in values)
        )


def _own_copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _outputs_of(path: Path, inputs: tuple[Any, ...]) -> list[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was exported for ")  # Often not where it is made.
        program = Program(path, mmap=True)
    return program(*map(_own_copy, torch_internals.tree_leaves(inputs)))


def _shake(inputs: tuple[Any, ...], seed: int) -> tuple[Any, ...]:
    """The inputs, with a little noise on each float."""
    generator = torch.Generator().manual_seed(seed)

    def shake(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        noise = torch.rand(x.shape, generator=generator, device="cpu").to(x)
        return x + noise * (x.abs() + 1e-3) * max(_NOISE, 2 * torch.finfo(x.dtype).eps)

    return tuple(torch_internals.tree_map_only(torch.Tensor, shake, inputs))


def _difference(got: Any, want: Any, tolerance: float) -> str | None:
    """How ``got`` is not ``want``, or None."""
    if isinstance(got, float) and isinstance(want, float):
        got, want = torch.tensor(got), torch.tensor(want)
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return None if type(got) is type(want) and got == want else f"is {got!r}, not {want!r}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    if want.is_complex():
        got, want = torch.view_as_real(got), torch.view_as_real(want.resolve_conj())
    if not want.is_floating_point():
        wrong = int((got != want).sum())
        return f"differs in {wrong} of {want.numel()}" if wrong > tolerance * want.numel() else None
    got, want = got.double(), want.double()
    finite = want.isfinite()
    if not got[~finite].allclose(want[~finite], equal_nan=True) or not got[finite].isfinite().all():
        return "has its NaNs or infinities elsewhere"
    error, norm = float((got - want)[finite].norm()), float(want[finite].norm())
    if error <= tolerance * norm + _ABSOLUTE_TOLERANCE * want.numel() ** 0.5:
        return None
    return f"is off by up to {float((got - want)[finite].abs().max()):.3g}"
