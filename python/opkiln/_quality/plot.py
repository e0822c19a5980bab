"""Quality against size, as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opkiln._base.files import check_writable, replacing

Row = dict[str, Any]
_FORMATS = ("png", "svg", "pdf")
_LEAST_DIVERGENCE = 1e-6  # Zero has no place on a logarithmic axis.


def check_plot(path: Path) -> None:
    """Refuses a plot that can't be made, before the long work that would fill it."""
    if path.suffix.lower().removeprefix(".") not in _FORMATS:
        raise ValueError(f"--plot must end in .{', .'.join(_FORMATS)}, got {path}")
    check_writable(path)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install 'opkiln[plot]'") from None


def _point(row: Row) -> tuple[float, float]:
    return row["bytes"] / 1e6, max(row["kl_divergence"], _LEAST_DIVERGENCE)


def draw(path: Path, title: str, widths: Sequence[Row], others: Sequence[Row]) -> None:
    """A line through ``widths``, and a mark for each of ``others``."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    # A dollar sign in a file's name is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(7.5, 4.5), dpi=120, layout="constrained")
        axes = figure.subplots()
        axes.set(title=title, xlabel="Weights (MB)", ylabel="KL divergence from float (nats)")
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        if widths:
            axes.plot(*zip(*sorted(map(_point, widths)), strict=True), "o-", color="black")
        for row in widths:
            place: Any = {"xytext": (-5, -11), "textcoords": "offset points", "ha": "right"}
            axes.annotate(row["name"], _point(row), **place)
        marks = [axes.plot(*_point(row), "s^Dv"[index % 4])[0] for index, row in enumerate(others)]
        if others:
            axes.legend(marks, [row["name"] for row in others])
        axes.margins(0.1)
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix.lower().removeprefix("."))
