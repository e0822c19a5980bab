"""Draws the rows that `cuda_linear.py --json` wrote, one panel for each layer."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot, ticker

STYLES = {
    "dense": ("dense (cuBLAS)", "#444444", "--"),
    "tinygemm": ("tinygemm", "#e69f00", "-"),
    "gemlite": ("GemLite", "#009e73", "-"),
    "humming": ("Humming", "#cc3311", "-"),
    "int4mv": ("opkiln int4mv", "#56b4e9", "-"),
    "opkiln": ("opkiln", "#0050b0", "-"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path, help="a .svg or .png to write")
    options = parser.parse_args()
    rows = json.loads(options.rows.read_text())
    layers = list(dict.fromkeys(row["layer"] for row in rows))

    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "opkiln"})
    lines = -(-len(layers) // 2)
    figure = pyplot.figure(figsize=(9, 3.2 * lines), layout="constrained")
    figure.suptitle(rows[0]["gpu"])
    for index, layer in enumerate(layers, 1):
        panel = figure.add_subplot(lines, 2, index, xlabel="tokens", ylabel="microseconds")
        for name, (label, color, dashes) in STYLES.items():
            points = [
                (row["tokens"], row["engines"][name]["us"])
                for row in rows
                if row["layer"] == layer and name in row["engines"]
            ]
            if points:
                panel.loglog(*zip(*points, strict=True), dashes, color=color, label=label)
        panel.set_title(layer, fontsize=9)
        panel.set_xscale("log", base=4)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            axis.set_minor_locator(ticker.NullLocator())
        panel.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
