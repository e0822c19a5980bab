"""Tables of 16 levels: what each code of 4 bits stands for."""

from collections.abc import Sequence
from typing import Any

import torch

from opkiln._base import checks

Levels = str | Sequence[float] | torch.Tensor
Table = tuple[float, ...]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LIMIT = 2.0**30  # The search for scales squares the levels.


def _as_float32(values: Sequence[float]) -> Table:
    return tuple(torch.tensor(values, dtype=torch.float32, device="cpu").tolist())


# Each in the order of its format's own codes.
TABLES: dict[str, Table] = {
    "nf4": _as_float32(
        (
            *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
            *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
            *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
            *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
        )
    ),
    "iq4": _as_float32((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "fp4": (*_E2M1, *(-level for level in _E2M1)),
}


def check_levels(levels: Any, bits: int = 4, symmetric: bool = True) -> Table | None:
    """The table that a ``levels`` argument names or holds."""
    if levels is None:
        return None
    if bits != 4:
        raise ValueError(f"levels are for codes of 4 bits, but bits is {bits}")
    if not symmetric:
        raise ValueError("levels take no offsets: leave symmetric True")
    wanted = f"levels must be {', '.join(map(repr, TABLES))} or 16 numbers, got {levels!r:.80}"
    if isinstance(levels, str):
        if levels.lower() not in TABLES:
            raise ValueError(wanted)
        return TABLES[levels.lower()]
    values = levels.tolist() if hasattr(levels, "tolist") else levels
    if not isinstance(values, Sequence):
        raise TypeError(wanted)
    if len(values) != 16:
        raise ValueError(wanted)
    table = _as_float32([checks.check_number("each of levels", value) for value in values])
    if not all(abs(level) <= _LIMIT for level in table):
        raise ValueError(f"levels must be finite and within 2^30 of zero, got {levels!r:.80}")
    if max(table) - min(table) < 1 / _LIMIT:
        raise ValueError(f"levels must span at least 2^-30, got {levels!r:.80}")
    return table


def describe_levels(levels: Levels) -> str:
    table = tuple(levels.tolist()) if isinstance(levels, torch.Tensor) else check_levels(levels)
    return next((name for name, known in TABLES.items() if known == table), "custom")


def as_tensor(table: Table | None, device: torch.device | str = "cpu") -> torch.Tensor | None:
    return None if table is None else torch.tensor(table, dtype=torch.float32, device=device)
