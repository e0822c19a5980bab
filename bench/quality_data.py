"""The texts and photographs of the quality benchmarks, from Debian 12's packages.

Packages are fetched with ``apt-get download`` and unpacked in the work folder, not installed.
"""

import gzip
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

CALIBRATION = "calibration"
# Nothing may be tuned on these.
TESTS = ("Jargon File", "Devil's Dictionary")
_PART = 45_000  # Characters of each source of the calibration text.


def unpacked(package: str, work: Path) -> Path:
    """The package's /usr/share."""
    folder = work / "debian" / package
    if not (folder / "files").is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
        archive = max(folder.glob("*.deb"))
        subprocess.run(["dpkg", "-x", archive, folder / "partial"], check=True)
        (folder / "partial").rename(folder / "files")
        archive.unlink()
    return folder / "files/usr/share"


def _unindented(path: Path) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [line.lstrip(" ") for line in file]


def _jargon(work: Path) -> str:
    """From its first chapter on."""
    path = unpacked("jargon-text", work) / "doc/jargon-text/jargon.txt.gz"
    return "".join(_unindented(path)[274:2100])


def _devil(work: Path) -> str:
    """Past its preface."""
    return "".join(_unindented(unpacked("dict-devil", work) / "dictd/devil.dict.dz"))[10_000:]


def _calibration(work: Path) -> str:
    """An essay, quotations and a manual."""
    essay = "".join(_unindented(unpacked("anarchism", work) / "doc/anarchism/markdown/secA2.md.gz"))
    files = (("fortunes", "science"), ("fortunes-min", "literature"), ("fortunes", "people"))
    paths = (unpacked(package, work) / "games/fortunes" / name for package, name in files)
    quotations = (it.read_text("utf-8").replace("\n%\n", "\n\n")[: _PART // 3] for it in paths)
    return "\n\n".join([essay[:_PART], *quotations, "\n".join(topics.values())[:_PART]])


def text_file(name: str, work: Path) -> Path:
    """``name`` is CALIBRATION or one of TESTS."""
    path = work / f"{name}.txt"
    if not path.exists():
        make = dict(zip((CALIBRATION, *TESTS), (_calibration, _jargon, _devil), strict=True))[name]
        path.write_text(make(work), "utf-8")
    return path


def photographs(work: Path) -> dict[str, list[Path]]:
    """Those to calibrate on, and two sets to score on. No picture is in two."""
    samples = unpacked("opencv-doc", work) / "doc/opencv-doc/examples"
    # Less the many shots of one chessboard.
    varied = sorted(it for it in samples.glob("data/*.jpg") if not it.stem[-2:].isdigit())
    return {
        CALIBRATION: varied,
        "Nature": sorted(unpacked("mate-backgrounds", work).glob("backgrounds/mate/nature/*.jpg")),
        "Signs": sorted(samples.glob("text/scenetext0*.jpg")),
    }
