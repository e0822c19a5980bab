"""An exported decoder in ExecuTorch's Python runtime."""

import torch

from opkiln._base.files import PathLike
from opkiln._executorch.program import Program
from opkiln._text import methods
from opkiln._text.codecs import codec_of_program


class TextProgram(Program):
    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        version = self._constant(methods.VERSION)
        if version is None:
            raise ValueError(f"{path} is not a language model; `opkiln export` writes those")
        if version != methods.CURRENT_VERSION:
            raise ValueError(
                f"{path} has text format {version}, and this opkiln reads {methods.CURRENT_VERSION}"
            )
        self.context: int = self._constant(methods.CONTEXT)
        self.max_tokens: int = self._constant(methods.MAX_TOKENS)
        if not all(isinstance(it, int) and it > 0 for it in (self.context, self.max_tokens)):
            raise ValueError(f"{path} is damaged: it has no valid context limit")
        self.vocabulary_size: int = self._forward.metadata.output_tensor_meta(0).sizes()[0]
        has_stops = self._constant(methods.STOP_TOKENS) is not None
        self.stop_tokens = list(self._load(methods.STOP_TOKENS).execute([])) if has_stops else []
        self.codec = codec_of_program(self._constant, path)

    def step(self, tokens: list[int], position: int) -> torch.Tensor:
        for first in range(0, len(tokens), self.max_tokens):
            piece = torch.tensor(tokens[first : first + self.max_tokens])
            logits = self(piece, torch.tensor([position + first]))[0]
        return logits
