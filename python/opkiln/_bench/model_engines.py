"""Each engine of the model benchmark, as a process that generates when asked."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opkiln._bench import model_worker

# Takes a prompt, or a batch, and a count of new tokens. Gives what `opkiln-run --json` prints.
Generate = Callable[[list[Any], int], dict[str, Any]]

_LOG_LINES = 5


@dataclasses.dataclass(frozen=True)
class ModelEngine:
    name: str
    generate: Generate
    weight_bytes_read: float
    cache_bytes_per_token: int


def runner(program: Path, threads: int, *flags: str) -> Generate:
    """Each call is a new process, so its times are those of a user's first prompt."""
    found = shutil.which("opkiln-run", path=sysconfig.get_path("scripts"))
    executable = found or shutil.which("opkiln-run")
    if executable is None:
        raise FileNotFoundError("opkiln-run is not installed; it is built with ExecuTorch")

    def generate(prompt: list[int], count: int) -> dict[str, Any]:
        command = [executable, str(program), "--tokens", ",".join(map(str, prompt)), *flags]
        command += ["-n", str(count), "--threads", str(threads), "--ignore-stop", "--json"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise RuntimeError(
                result.stderr.strip() or f"opkiln-run ended with {result.returncode}"
            )
        return json.loads(result.stdout)

    return generate


@contextlib.contextmanager
def worker(engine: Callable[..., Any], **settings: Any) -> Iterator[Generate]:
    """``engine`` is a function of ``model_worker``, and ``settings`` are its arguments."""
    command = [sys.executable, "-P", model_worker.__file__, engine.__name__, json.dumps(settings)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
        )

        def generate(prompt: list[Any], count: int) -> dict[str, Any]:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps([prompt, count]).encode() + b"\n")
            if answer := process.stdout.readline():
                return json.loads(answer)
            log.seek(0)
            reason = "".join(log.readlines()[-_LOG_LINES:])
            raise RuntimeError(f"{engine.__name__} ended with {process.wait()}:\n{reason}")

        with process:
            try:
                yield generate
            finally:
                process.kill()
