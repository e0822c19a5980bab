"""Opens an exported language model in ExecuTorch's Python runtime."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import PathLike
from opkiln._executorch.program import Program
from opkiln._models.decoder import Batch, Cache, UnpagedDecoder
from opkiln._text import methods
from opkiln._text.codecs import codec_of_program
from opkiln._text.model import TextModel
from opkiln._text.penalties import Penalties
from opkiln._text.sampling import HeldLogits
from opkiln._text.snapshots import Snapshots
from opkiln._text.stop_strings import check_stop_strings


class _ProgramDecoder(UnpagedDecoder):
    """The program holds its cache, so it serves one sequence."""

    has_one_cache = True

    def __init__(self, program: Program, is_flat: bool) -> None:
        sizes = [program.constant(it) for it in (methods.CONTEXT, methods.MAX_TOKENS)]
        shape = [size for it in program.traced_outputs() for size in getattr(it, "shape", ())]
        if len(shape) != 1 or not all(type(it) is int and it > 0 for it in sizes + shape):
            raise ValueError("it has no valid context limit or logits")
        super().__init__(sizes[0], shape[0], sizes[1], max_rows=1)
        self.why_not_fused = program.constant(methods.WHY_NOT_FUSED)
        self._program, self._is_flat = program, is_flat
        self.max_rewind = program.constant(methods.MAX_REWIND)
        self.runs_ahead = program._can_follow(HeldLogits.OP) and not is_flat
        self._snapshots = None
        if self.max_rewind is not None:
            size = program.constant(methods.FLEETING_BYTES)
            are_counts = type(size) is type(self.max_rewind) is int and self.max_rewind >= 0
            if not are_counts or not 0 < size <= program._state_bytes():
                raise ValueError("it has no valid limit on going back")
            self._snapshots = Snapshots(program, size, self.max_rewind)

    def step(self, batch: Batch, caches: Sequence[Cache]) -> Any:
        """A step ahead of the sampler leaves its logits on the GPU, unless they will be read."""
        if batch.choices is None:
            return super().step(batch, caches)
        is_fed = batch.borrows and isinstance(batch.choices, HeldLogits)
        token, position = 0 if is_fed else max(batch.choices.tolist()[0][0], 0), batch.positions[0]
        if not batch.borrows:
            return super().step(batch._replace(tokens=[token]), caches)
        self._check_fits(position + 1)
        caches[0].advance(position, position + 1)
        with self._stepping(position, 1):
            self._program._start(torch.tensor([[token]]), torch.tensor([position]), is_fed=is_fed)
        return HeldLogits(self._program)

    def resumes_at(self, cache: Cache, wanted: int) -> int:
        return wanted if self._snapshots is None else self._snapshots.resumes_at(wanted)

    def take_snapshot(self) -> None:
        if self._snapshots is not None:
            self._snapshots.take()

    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        return []

    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        ids = torch.tensor(tokens if self._is_flat else [tokens])
        with self._stepping(position, len(tokens)):
            logits = self._program(ids, torch.tensor([position]))[0]
        return logits[None][: len(rows)]

    @contextlib.contextmanager
    def _stepping(self, position: int, count: int) -> Iterator[None]:
        if self._snapshots is not None:
            self._snapshots.begin_step(position, count)
        yield
        if self._snapshots is not None:
            self._snapshots.end_step(count)


def open_program(path: PathLike, mmap: bool = False) -> TextModel:
    program = Program(path, mmap)
    version = program.constant(methods.VERSION)
    if version is None:
        raise ValueError(f"{path} is not a language model; `opkiln export` writes those")
    if type(version) is not int or not 1 <= version <= methods.CURRENT_VERSION:
        raise ValueError(
            f"{path} has text format {version}, "
            f"and this opkiln reads up to {methods.CURRENT_VERSION}"
        )
    codec = codec_of_program(program.constant, path)
    try:
        decoder = _ProgramDecoder(program, is_flat=version == 1)
        stop_tokens = [int(token) for token in program.constants(methods.STOP_TOKENS)]
        stop_strings = check_stop_strings(
            methods.STOP_STRINGS, program.constants(methods.STOP_STRINGS)
        )
        penalties = Penalties.of_program(program.constants)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return TextModel(str(path), decoder, codec, stop_tokens, stop_strings, penalties, [Path(path)])
