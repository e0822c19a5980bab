"""Checks of what an op's kernels compute. Each returns a note of what it covered."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln._ops.declaration import dtype_name
from opkiln._testing.call import (
    REFERENCE,
    Call,
    Kernel,
    has_same_bits,
    misaligned,
    scattered,
)
from opkiln._testing.compare import Tolerance, errors_naming

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Inapplicable(Exception):
    """Says why a check has nothing to run."""


@dataclasses.dataclass(frozen=True)
class Subject:
    call: Call
    kernels: list[Kernel]
    tolerance: Tolerance
    reference: Callable[..., Any] | None = None

    def kernels_for(self, call: Call) -> list[Kernel]:
        return [kernel for kernel in self.kernels if call.suits(kernel)]


def _names(kernels: list[Kernel]) -> str:
    return ", ".join(map(str, kernels))


def check_reference(subject: Subject) -> str:
    if subject.reference is None:
        raise Inapplicable("no reference function was given")
    call = subject.call
    expected = call.apply(subject.reference, call.copies())
    subject.tolerance.check(call.run(), expected, any_precision=True)
    return "the plain CPU kernel matches the function"


def check_kernels(subject: Subject) -> str:
    others = [kernel for kernel in subject.kernels_for(subject.call) if kernel != REFERENCE]
    if not others:
        raise Inapplicable("only the plain CPU kernel can run here")
    expected = subject.call.run()
    for kernel in others:
        with errors_naming(kernel):
            subject.tolerance.check(subject.call.run(kernel), expected)
    return _names(others)


def check_dtypes(subject: Subject) -> str:
    allowed = {
        name
        for arg, tensor in subject.call.tensors
        if tensor.is_floating_point() and len(arg.dtypes) > 1
        for name in arg.dtypes
    }
    dtypes = [dtype for dtype in FLOATS if dtype_name(dtype) in allowed]
    if not dtypes:
        raise Inapplicable("no floating input has a choice of dtypes")
    for dtype in dtypes:
        # Rounded first, so that both calls see the same values.
        call = subject.call.cast(torch.float32).cast(dtype)
        expected = call.cast(torch.float32).run()
        for kernel in subject.kernels_for(call):
            with errors_naming(f"{kernel} in {dtype_name(dtype)}"):
                subject.tolerance.check(call.run(kernel), expected, any_precision=True)
    return ", ".join(map(dtype_name, dtypes))


def check_strides(subject: Subject) -> str:
    kernels = subject.kernels_for(subject.call)
    for kernel in kernels:
        expected = subject.call.run(kernel)
        for layout in (misaligned, scattered):
            with errors_naming(f"{kernel} on {layout.__name__} inputs"):
                subject.tolerance.check(subject.call.run(kernel, layout), expected)
    return _names(kernels)


def check_empty(subject: Subject) -> str:
    count = 0
    for call in subject.call.emptied():
        try:
            expected = call.run()
        except RuntimeError:
            continue  # An op may refuse, as one that reads rows of an empty table must.
        count += 1
        if subject.reference is not None:
            # So may the function, as torch.amax does.
            with contextlib.suppress(IndexError, RuntimeError, ValueError, ZeroDivisionError):
                wanted = call.apply(subject.reference, call.copies())
                with errors_naming(call):
                    subject.tolerance.check(expected, wanted, any_precision=True)
        for kernel in subject.kernels_for(call):
            with errors_naming(f"{kernel} on {call}"):
                subject.tolerance.check(call.run(kernel), expected)
    if count == 0:
        raise Inapplicable("the op takes no empty input")
    return "1 shape" if count == 1 else f"{count} shapes"


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_repeatable(subject: Subject) -> str:
    kernels = subject.kernels_for(subject.call)
    for kernel in kernels:
        with _threads(1):
            first = subject.call.run(kernel)
        with _threads(3):
            second = subject.call.run(kernel)
        if changed := [name for name in first if not has_same_bits(first[name], second[name])]:
            raise AssertionError(
                f"{kernel}: {changed[0]} has other bits on a second run, with more threads; "
                "look for a race, an element that is never written or a sum in no fixed order"
            )
    return _names(kernels)
