import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from opkiln._ops.declaration import dtype_name
from opkiln._testing.call import Results

# About four units in the last place of a 16-bit float. The wide ones leave room for long sums.
_RELATIVE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@contextlib.contextmanager
def errors_naming(subject: object) -> Iterator[None]:
    """Prefixes an op's error, or a wrong result's, with what was being run."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"{subject}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None

    def check(self, actual: Results, expected: Results, any_precision: bool = False) -> None:
        for name, tensor in actual.items():
            self._check(name, tensor.detach().cpu(), expected[name].detach().cpu(), any_precision)

    def _check(
        self, name: str, actual: torch.Tensor, expected: torch.Tensor, any_precision: bool
    ) -> None:
        are_floats = actual.is_floating_point() and expected.is_floating_point()
        same_dtype = actual.dtype == expected.dtype or (any_precision and are_floats)
        if actual.shape != expected.shape or not same_dtype:
            raise AssertionError(
                f"{name} is {dtype_name(actual.dtype)}{list(actual.shape)}, "
                f"expected {dtype_name(expected.dtype)}{list(expected.shape)}"
            )
        wrong = ~self._are_close(actual, expected) if are_floats else actual != expected
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} elements of {name} are wrong; "
                f"the first, at {list(first)}, is {actual[first].item()}, "
                f"expected {expected[first].item()}"
            )

    def _are_close(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        rtol = max(_RELATIVE[actual.dtype], _RELATIVE[expected.dtype], self.rtol or 0)
        wanted = expected.to(actual.dtype).double()  # So that an overflow is expected too.
        atol = self.atol
        if atol is None:
            # A sum's error follows the size of its terms, and not its own. The median ignores
            # outliers, which would hide wrong values among the rest.
            sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
            info = torch.finfo(actual.dtype)
            atol = 2 * rtol * float(sizes.median()) + info.tiny * info.eps if len(sizes) else 0.0
        return torch.isclose(actual.double(), wanted, rtol=rtol, atol=atol, equal_nan=True)
