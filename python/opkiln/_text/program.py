"""Opens an exported language model in ExecuTorch's Python runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import PathLike
from opkiln._executorch.program import Program
from opkiln._models.decoder import Cache, Decoder
from opkiln._text import methods
from opkiln._text.codecs import codec_of_program
from opkiln._text.model import TextModel
from opkiln._text.penalties import Penalties
from opkiln._text.stop_strings import check_stop_strings


class _TextProgram(Program):
    def read(self, method: str) -> list[Any]:
        """The results of a constant method, or none if the program lacks it."""
        return list(self._load(method).execute([])) if self._constant(method) is not None else []

    def read_one(self, method: str) -> Any:
        return self._constant(method)

    def logits_shape(self) -> list[int]:
        return list(self._forward.metadata.output_tensor_meta(0).sizes())


class _ProgramDecoder(Decoder):
    """The program holds its cache, so it serves one sequence."""

    def __init__(self, program: _TextProgram, is_flat: bool) -> None:
        sizes = [program.read_one(it) for it in (methods.CONTEXT, methods.MAX_TOKENS)]
        shape = program.logits_shape()
        if len(shape) != 1 or not all(type(it) is int and it > 0 for it in sizes + shape):
            raise ValueError("it has no valid context limit or logits")
        super().__init__(sizes[0], shape[0], sizes[1], max_rows=1)
        self.why_not_fused = program.read_one(methods.WHY_NOT_FUSED)
        self._program, self._is_flat = program, is_flat

    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        return []

    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        ids = torch.tensor(tokens if self._is_flat else [tokens])
        return self._program(ids, torch.tensor([position]))[0][None][: len(rows)]


def open_program(path: PathLike) -> TextModel:
    program = _TextProgram(path)
    version = program.read_one(methods.VERSION)
    if version is None:
        raise ValueError(f"{path} is not a language model; `opkiln export` writes those")
    if type(version) is not int or not 1 <= version <= methods.CURRENT_VERSION:
        raise ValueError(
            f"{path} has text format {version}, "
            f"and this opkiln reads up to {methods.CURRENT_VERSION}"
        )
    codec = codec_of_program(program.read_one, path)
    try:
        decoder = _ProgramDecoder(program, is_flat=version == 1)
        stop_tokens = [int(token) for token in program.read(methods.STOP_TOKENS)]
        stop_strings = check_stop_strings(methods.STOP_STRINGS, program.read(methods.STOP_STRINGS))
        penalties = Penalties.of_program(program.read)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return TextModel(str(path), decoder, codec, stop_tokens, stop_strings, penalties, Path(path))
