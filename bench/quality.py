"""Calibration's KL divergence beside llama.cpp's with an importance matrix, and auto-round's.

    python bench/quality.py MODEL [MODEL ...] --work FOLDER [--llama-cpp SOURCE] [--plot FILE]

Every step keeps its result in FOLDER, so a run goes on where the last one stopped. Delete a row's
.json to measure it again. llama.cpp's rows need its llama-imatrix and llama-quantize to be built,
and auto-round's need its package.

All models are scored as by ``opkiln eval``, on opkiln's kernels, which import a GGUF's weights
without loss. All calibrate on the same windows of one text.
"""

import argparse
import fnmatch
import functools
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from quality_data import CALIBRATION, TESTS, text_file

import opkiln
from opkiln._checkpoints.loading import open_contents
from opkiln._checkpoints.source import locate
from opkiln._quality.scoring import Reference, windows_of
from opkiln._quant.calibrate.text import text_examples
from opkiln._text.codecs import codec_of_checkpoint

GGUF_TYPES = ("Q4_0", "Q3_K_M", "Q4_K_M")
WIDTHS = (4, 3)
TOKENS, CONTEXT = 16384, 512
Row = dict[str, Any]


def run(*command: Any) -> dict[str, float]:
    """What the command cost."""
    print("+", *command, file=sys.stderr, flush=True)
    arguments = [str(it) for it in command]
    # Through GNU time, since a child's own peak would start from this process's.
    with tempfile.NamedTemporaryFile("r") as report:
        subprocess.run(["time", "-f", "%U %S %M", "-o", report.name, *arguments], check=True)
        user, system, kibibytes = map(float, report.read().split())
    return {"cpu_seconds": user + system, "peak_bytes": kibibytes * 1024}


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """``path``, which appears only once ``write`` has finished it."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        partial.rename(path)
    return path


class Study:
    """Of one model."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._name, self._options = name, options
        self._folder = options.work / Path(name).name
        self._folder.mkdir(parents=True, exist_ok=True)
        self._text = text_file(CALIBRATION, options.work)
        self._threads = torch.get_num_threads()

    def rows(self) -> Iterator[Row]:
        """Those that were measured earlier, and those that are asked for and can be now."""
        for name, series, make in self._plan():
            path = self._folder / f"{name}.json"
            is_wanted = any(fnmatch.fnmatch(name, pattern) for pattern in self._options.only)
            if is_wanted and make is not None:
                kept(path, functools.partial(self._measure, make))
            if path.exists():
                yield {"name": name, "series": series, **json.loads(path.read_text())}

    def _plan(self) -> Iterator[tuple[str, str, Callable[[], tuple[Path, Row]] | None]]:
        for kind in GGUF_TYPES:
            make = self._options.llama_cpp and functools.partial(self._gguf, kind)
            yield f"llama.cpp {kind}", "llama.cpp, importance matrix", make
            if (peer := self._folder / f"llama.cpp {kind}.json").exists():
                size = ("--size-mb", json.loads(peer.read_text())["bytes"] / 1e6)
                make = functools.partial(self._own, "--calibrate", self._text, *size)
                yield f"opkiln at the size of {kind}", "opkiln, --size-mb", make
        for bits in WIDTHS:
            own = functools.partial(self._own, "--bits", bits, "--calibrate")
            yield f"opkiln {bits} bits", "opkiln, --bits", functools.partial(own, self._text)
            yield f"opkiln {bits} bits, self", 'opkiln, --bits, "self"', own
            make = importlib.util.find_spec("auto_round") and functools.partial(self._tuned, bits)
            yield f"auto-round {bits} bits", "auto-round", make

    def _own(self, *flags: Any) -> tuple[Path, Row]:
        path = self._folder / "opkiln"  # Each run replaces the last one's model.
        command = (sys.executable, "-m", "opkiln", "quantize", self._source, "-o", path)
        cost = run(*command, "--threads", self._threads, *flags)
        return path, cost | {"bytes": (path / "model.safetensors").stat().st_size}

    def _tuned(self, bits: int) -> tuple[Path, Row]:
        folder = self._folder / f"auto-round-{bits}"
        torch.save(self._calibration_ids(), windows := self._folder / "windows.pt")
        script = Path(__file__).with_name("quality_auto_round.py")
        cost = run(sys.executable, script, self._source, windows, folder, "--bits", bits)
        path = next(folder.rglob("model.safetensors")).parent
        # It leaves the embedding and the output layer in float, which takes 16 bits.
        tensors = {*opkiln.load_model(path).bfloat16().state_dict(keep_vars=True).values()}
        return path, cost | {"bytes": sum(it.nbytes for it in tensors)}

    def _gguf(self, kind: str) -> tuple[Path, Row]:
        import gguf

        source = self._options.llama_cpp
        tools = self._options.llama_tools or source / "build/bin"

        def convert(path: Path) -> None:
            script = source / "convert_hf_to_gguf.py"
            run(sys.executable, script, self._source, "--outtype", "bf16", "--outfile", path)

        def collect(path: Path) -> None:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self._source)
            # It cuts the text into windows itself, and drops a last one that is short.
            ids = [*self._calibration_ids().flatten().tolist(), *tokenizer.encode(" and" * 64)]
            (text := self._folder / "windows.txt").write_text(tokenizer.decode(ids), "utf-8")
            flags = ("-c", CONTEXT, "-b", CONTEXT, "-t", self._threads, "--no-ppl", "--no-escape")
            run(tools / "llama-imatrix", "-m", dense, "-f", text, "-o", path, *flags)

        def quantize(path: Path) -> None:
            run(tools / "llama-quantize", "--imatrix", matrix, dense, path, kind, self._threads)

        dense = kept(self._folder / "bf16.gguf", convert)
        matrix = kept(self._folder / "imatrix.gguf", collect)
        path = kept(self._folder / f"{kind}.gguf", quantize)
        # Its vocabulary doesn't count, though the header of opkiln's file does.
        return path, {"bytes": sum(int(it.n_bytes) for it in gguf.GGUFReader(path).tensors)}

    @functools.cached_property
    def _source(self) -> Path:
        return locate(self._name)

    @functools.cached_property
    def _codec(self) -> Any:
        return codec_of_checkpoint(open_contents(self._source))

    def _calibration_ids(self) -> torch.Tensor:
        """The windows that ``--calibrate`` takes from the text."""
        examples = text_examples(opkiln.load_model(self._source), self._text, self._codec, TOKENS)
        return torch.cat([example.args[0] for example in examples])

    def _measure(self, make: Callable[[], tuple[Path, Row]], result: Path) -> None:
        path, row = make()
        model = opkiln.load_model(path).float()
        row["kl"] = {text: self._divergence(model, text) for text in TESTS}
        result.write_text(json.dumps(row))

    def _divergence(self, model: Any, text: str) -> float:
        ids = self._codec.encode_text(text_file(text, self._options.work).read_text("utf-8"))
        windows = windows_of(ids[: TOKENS + 1], CONTEXT, self._codec.start_tokens)

        def record(path: Path) -> None:
            with path.open("wb") as file:
                Reference(windows, file).record(opkiln.load_model(self._source).float())

        with kept(self._folder / f"{text}.logits", record).open("rb") as file:
            return Reference(windows, file).score(model).kl_divergence


def draw(path: Path, studies: dict[str, list[Row]]) -> None:
    """A row of plots for each model, and a column for each text."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(9, 3.8 * len(studies)), dpi=110, layout="constrained")
    grid = figure.subplots(len(studies), len(TESTS), sharey="row", squeeze=False)
    kinds = list(dict.fromkeys(row["series"] for rows in studies.values() for row in rows))
    for panels, (model, rows) in zip(grid, studies.items(), strict=True):
        for axes, text in zip(panels, TESTS, strict=True):
            axes.set(title=f"{Path(model).name}, {text}", xlabel="Weights (MB)", yscale="log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
            axes.grid(alpha=0.3)
            axes.margins(0.22)
            for index, kind in enumerate(kinds):
                own = [row for row in rows if row["series"] == kind]
                points = [(row["bytes"] / 1e6, row["kl"][text]) for row in own]
                if points:
                    style = f"C{index}{'sox+^'[index]}"
                    axes.plot(*zip(*points, strict=True), style, label=kind)
                for row, point in zip(own, points, strict=True):
                    if "size" not in row["name"] and "self" not in row["name"]:
                        place = {"xytext": (7, -3), "textcoords": "offset points", "fontsize": 8}
                        axes.annotate(row["name"].split(" ", 1)[1], point, **place)
        panels[0].set_ylabel("KL divergence from float (nats)")
    grid[0, 0].legend(fontsize=8, loc="lower left")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", help="hub ids or folders of float models")
    parser.add_argument("--work", type=Path, required=True, help="takes 4 GB for SmolLM2-135M")
    parser.add_argument("--only", nargs="*", default=["*"], help="patterns of rows to measure")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--llama-tools", type=Path, help="its programs, if not in build/bin")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    studies: dict[str, list[Row]] = {model: [] for model in options.models}
    for model, rows in studies.items():
        rows += Study(model, options).rows()
    for model, rows in studies.items():
        print(f"\n| {Path(model).name} | MB | {' | '.join(TESTS)} | CPU seconds | Peak GB |")
        print("|---|--:|--:|--:|--:|--:|")
        for row in rows:
            cells = [f"{row['bytes'] / 1e6:.1f}", *(f"{row['kl'][it]:.4f}" for it in TESTS)]
            if "cpu_seconds" in row:
                cells += [f"{row['cpu_seconds']:.0f}", f"{row['peak_bytes'] / 1e9:.2f}"]
            print(f"| {row['name']} | {' | '.join(cells)} |")
    if options.plot:
        draw(options.plot, studies)


if __name__ == "__main__":
    main()
