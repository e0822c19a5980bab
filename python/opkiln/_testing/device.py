"""Runs an op's kernels for one device against its plain CPU kernel, on inputs drawn for it."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from opkiln._ops.declaration import Declaration, dtype_name
from opkiln._testing import kernels
from opkiln._testing.built_in_cases import CASES
from opkiln._testing.call import REFERENCE, Call, kernels_on
from opkiln._testing.compare import Tolerance, errors_naming
from opkiln._testing.samples import ODD_SIZES, RANDOM, ROUND_SIZES, draw

_CHECKS = (
    kernels.check_kernels,
    kernels.check_strides,
    kernels.check_empty,
    kernels.check_repeatable,
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    note: str
    calls: int = 0
    failures: tuple[str, ...] = ()


def _dtypes(op: Declaration, device: str) -> list[torch.dtype]:
    allowed = {name for arg in op.inputs for name in arg.dtypes}
    if device == "mps":
        allowed.discard("float64")
    return [dtype for dtype in kernels.FLOATS if dtype_name(dtype) in allowed] or [torch.float32]


def _calls(op: Declaration, device: str) -> Iterator[tuple[Call, Tolerance]]:
    cases = CASES.get(op.name) if op.library == "opkiln" else None
    optional = {arg.name: RANDOM for arg in op.inputs if arg.is_tensor and arg.optional}
    for dtype in _dtypes(op, device):
        for case in cases or []:
            yield draw(op, case, dtype), Tolerance(case.get("rtol"))
        for case, sizes in [] if cases else [({}, ODD_SIZES), (optional, ROUND_SIZES)]:
            try:
                call = draw(op, case, dtype, sizes)
                call.apply(op.packet.default, call.copies())
            except RuntimeError:
                continue  # These break a rule that the declaration doesn't state.
            yield call, Tolerance()


def judge(op: Declaration, device: str) -> Verdict:
    present = kernels_on(op, device)
    if not present:
        return Verdict(f"has no {device} kernel")
    calls, failures = 0, []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for call, tolerance in _calls(op, device):
            calls += 1
            try:
                with errors_naming(call):
                    for check in _CHECKS:
                        with contextlib.suppress(kernels.Inapplicable):
                            check(kernels.Subject(call, present, tolerance))
            except AssertionError as error:
                failures.append(str(error))
    if calls == 0:
        return Verdict("not run: it refuses random inputs; use opkiln.testing.check_op")
    if failures:
        return Verdict(f"FAILED {len(failures)} of {calls} calls", calls, tuple(failures))
    others = ", ".join(str(kernel) for kernel in present if kernel != REFERENCE)
    return Verdict(f"ok  {calls:3} calls  {others or 'only the reference'}", calls)
