"""Generates from the .pte of an encoder-decoder model, such as Whisper or T5."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from opkiln._base.checks import check_integer
from opkiln._base.files import PathLike
from opkiln._executorch.program import Program

# The program's constant methods. docs/encoders.md describes them for apps.
MAX_TOKENS = "opkiln_max_decoder_tokens"
SOURCE_SHAPE = "opkiln_source_shape"  # The largest, if it is of ids.
PROMPT = "opkiln_decoder_prompt"
LANGUAGES = "opkiln_language_tokens"
SUPPRESSED = "opkiln_suppressed_tokens"
SUPPRESSED_FIRST = "opkiln_suppressed_first_tokens"
STOP_TOKENS = "get_eos_ids"
# In the prompt, it stands for the likeliest of the languages.
DETECTED_LANGUAGE = -1


class EncoderDecoder:
    """A .pte from :func:`export_encoder_decoder`. Threads that share one take turns.

    Attributes:
        max_tokens: the most tokens of a prompt and its result together.
    """

    def __init__(self, path: PathLike, mmap: bool = False) -> None:
        self._program = program = Program(path, mmap)
        if not {"encode", "decode", MAX_TOKENS, SOURCE_SHAPE, PROMPT} <= set(program.method_names):
            raise ValueError(f"{path} is not a program from opkiln.export_encoder_decoder")
        self.max_tokens: int = program.constant(MAX_TOKENS)
        self._vocabulary_size = len(program.traced_outputs("decode")[-1])
        self._source_shape = program.constants(SOURCE_SHAPE)
        self._prompt, self._stop_tokens = map(program.constants, (PROMPT, STOP_TOKENS))
        self._languages, self._suppressed, self._suppressed_first = (
            np.array(program.constants(name), np.int64)
            for name in (LANGUAGES, SUPPRESSED, SUPPRESSED_FIRST)
        )
        self._lock = threading.Lock()  # The program holds one source and one text.

    def generate(
        self,
        source: torch.Tensor,
        prompt: Sequence[int] | None = None,
        max_new_tokens: int | None = None,
    ) -> list[int]:
        """Runs the encoder once, and decodes greedily. Returns the ids before the stop token.

        Args:
            source: what the encoder takes, for one sequence: ids ``[1, S]``, or Whisper's features.
            prompt: the decoder's first ids. By default the model's start token; for Whisper also
                the language that it detects, and the tokens to transcribe without timestamps.
            max_new_tokens: by default, as many as ``max_tokens`` has room for.
        """
        tokens = list(self._prompt) if prompt is None else self._checked("prompt", prompt)
        room = self.max_tokens - len(tokens)
        if max_new_tokens is not None:
            room = min(room, check_integer("max_new_tokens", max_new_tokens, 0, 2**31))
        result: list[int] = []
        with self._lock:
            self._encode(source)
            logits = self._step(tokens[0], 0)
            for position, token in enumerate(tokens[1:], 1):
                if token == DETECTED_LANGUAGE:
                    token = int(self._languages[logits[self._languages].argmax()])
                logits = self._step(token, position)
            logits[self._suppressed_first] = -np.inf
            while len(result) < room:
                if result:
                    logits = self._step(result[-1], len(tokens) + len(result) - 1)
                logits[self._suppressed] = -np.inf
                if np.isnan(logits[token := int(logits.argmax())]):
                    raise ValueError("the logits hold NaN; source must be finite")
                if token in self._stop_tokens:
                    break
                result.append(token)
        return result

    def logits(self, source: torch.Tensor, ids: Sequence[int]) -> torch.Tensor:
        """The decoder's logits after each of ``ids``: float32 ``[len(ids), vocabulary]``."""
        tokens = self._checked("ids", ids)
        with self._lock:
            self._encode(source)
            rows = [self._step(token, position) for position, token in enumerate(tokens)]
        return torch.from_numpy(np.stack(rows))

    def _checked(self, name: str, ids: Sequence[int]) -> list[int]:
        check_integer(f"the length of {name}", len(ids), 1, self.max_tokens)
        return [check_integer(f"each of {name}", it, 0, self._vocabulary_size - 1) for it in ids]

    def _encode(self, source: torch.Tensor) -> None:
        if not isinstance(source, torch.Tensor):
            raise TypeError(f"source must be a tensor, got {type(source).__name__}")
        shape, largest = list(source.shape), self._source_shape
        if len(largest) == len(shape) == 2 and shape[0] == 1:
            check_integer("the length of source", shape[1], 1, largest[1])
        elif shape != largest:
            wanted = "[1, length]" if len(largest) == 2 else largest
            raise ValueError(f"source must have shape {wanted}, got {shape}")
        self._program(source, method="encode")

    def _step(self, token: int, position: int) -> np.ndarray:
        """As an array: torch's argmax would wake threads that then compete with the program's."""
        inputs = torch.tensor([[token]]), torch.tensor([position])
        return self._program(*inputs, method="decode")[-1].numpy()
