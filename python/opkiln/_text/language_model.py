"""Text generation as a library."""

import contextlib
import operator
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln._base.checks import check_device, check_integer
from opkiln._base.files import PathLike
from opkiln._base.limits import EXPORT_CONTEXT, MAX_CACHE_TOKENS, MAX_CONTEXT, MAX_SEQUENCES
from opkiln._executorch.devices import check_export_device
from opkiln._models.caches import Pool
from opkiln._text.answer import Answer, StreamedAnswer
from opkiln._text.capacity import usual_cache_tokens, usual_sequences
from opkiln._text.export import export_text_model
from opkiln._text.generation import Generation, Request
from opkiln._text.jobs import Scoring
from opkiln._text.model import TextModel
from opkiln._text.program import open_program
from opkiln._text.scheduler import Scheduler
from opkiln._text.sources import open_checkpoint, open_transformers_model

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]


class LanguageModel:
    """A language model that answers prompts and conversations.

    Calls hold no state: each passes its whole conversation, and the model computes only what
    follows the part that is in its cache. Threads may share one, and their calls are batched.

    Args:
        source: a hub id, a folder, a GGUF file, a .pte or a transformers model, which is not
            changed.
        device: by default the CPU, or where a transformers model is.
        context: the most tokens of one sequence. By default, the model's own limit.
        tokenizer: for a transformers model, if not that of the checkpoint that it came from.
        adapter: the folder or hub id of a LoRA adapter, as PEFT saves it. It runs beside the
            quantized weights, and is not rounded.
        mmap: for a .pte, as in :func:`load_program`: it loads sooner, but overwriting the file in
            place then makes each call fail, or kills the process.
        max_sequences: the most answers in a batch; others wait. By default 64, or 4 where they
            only take turns: off the fused path.
        cache_tokens: the most tokens that all answers hold in the cache, which also limits the
            context. By default, what a quarter of the memory holds (on CUDA, of the GPU's free
            memory), and at least one context.
        cache_dtype: ``"int8"`` nearly halves the cache, at some cost in quality. It needs the
            fused path. An export keeps it, and one for Metal is refused.
        **scheme: the arguments of :func:`quantize_`. A float model is quantized by their defaults.
            Of a quantized one, they change only the layers that it left in float.

    Attributes:
        why_not_fused: None on the fused path, or else a sentence that says why not.
        export_context: ``context`` if that was given, or else at most 2,048 tokens.
        report: what became of each layer, if any was quantized here.
    """

    def __init__(
        self,
        source: Any,
        device: torch.device | str | None = None,
        context: int | None = None,
        *,
        tokenizer: Any = None,
        adapter: PathLike | None = None,
        mmap: bool = False,
        max_sequences: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: str = "float16",
        **scheme: Any,
    ) -> None:
        if context is not None:
            check_integer("context", context, 2, MAX_CONTEXT)
        if max_sequences is not None:
            check_integer("max_sequences", max_sequences, 1, MAX_SEQUENCES)
        if cache_tokens is not None:
            check_integer("cache_tokens", cache_tokens, context or 2, MAX_CACHE_TOKENS)
        if cache_dtype not in ("float16", "int8"):
            raise ValueError(f"cache_dtype must be 'float16' or 'int8', got {cache_dtype!r}")
        if mmap and not is_program(source):
            raise ValueError("mmap is for a .pte; other weights are repacked as they load")
        start = time.perf_counter()
        cells = getattr(torch, cache_dtype)
        self._model = _open(source, device, context, cells, tokenizer, adapter, mmap, scheme)
        self._load_seconds = time.perf_counter() - start
        decoder = self._model.decoder
        self.context = decoder.context = min(decoder.context, cache_tokens or MAX_CONTEXT)
        self._scheduler = Scheduler(
            Pool(decoder, cache_tokens or usual_cache_tokens(decoder)),
            max_sequences or usual_sequences(decoder),
            decoder.max_tokens,
        )
        self.vocabulary_size = decoder.vocabulary_size
        self.why_not_fused = decoder.why_not_fused
        self.report = self._model.report
        self.has_tokenizer = self._model.codec is not None
        self.has_chat_template = bool(self._model.codec and self._model.codec.has_chat_template)
        self.export_context = context or min(self.context, EXPORT_CONTEXT)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        ignore_stop: bool = False,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Answers a prompt.

        Args:
            prompt: one user message, a list of ``{"role": ..., "content": ...}``, or token ids.
            temperature: 0 picks the likeliest token, whatever the next three say.
            top_p: draws only from the likeliest tokens that hold this share.
            top_k: draws only from this many.
            min_p: draws only from those with this share of the likeliest one's chance.
            repetition_penalty: as in transformers. By default, that of the model's own settings.
            seed: a random one by default.
            stop: strings that end the answer, and are left out of its text.
            ignore_stop: go on past the model's own stop tokens.
            presence_penalty, frequency_penalty: as in OpenAI's API.
            on_text: called with each piece of the answer as it comes.
        """
        request = Request(
            *(self._model, max_new_tokens, temperature, top_p, top_k, min_p, repetition_penalty),
            *(seed, stop, ignore_stop, presence_penalty, frequency_penalty),
        )
        result = self._begin(prompt)
        if on_text is None:
            self._scheduler.run([Answer(request, result)])
            return result
        with contextlib.closing(self._pieces(StreamedAnswer(request, result))) as pieces:
            for piece in pieces:
                on_text(piece)
        return result

    def stream(self, prompt: Prompt, *args: Any, **settings: Any) -> Iterator[str]:
        """The pieces of :meth:`generate`'s text, as they come. Leave the loop to stop early.

        A model with no tokenizer gives its ids, as in ``"1,2,3"``.
        """
        request = Request(self._model, *args, **settings)
        return self._pieces(StreamedAnswer(request, self._begin(prompt)))

    def generate_batch(
        self, prompts: Iterable[Prompt], *args: Any, **settings: Any
    ) -> list[Generation]:
        """:meth:`generate` for each prompt, in a batch. A bad one is refused before any begins.

        The settings, a seed included, are those of each answer.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, got one string")
        request = Request(self._model, *args, **settings)
        answers = [Answer(request, self._begin(prompt)) for prompt in prompts]
        self._scheduler.run(answers)
        return [answer.result for answer in answers]

    def encode(self, prompt: Prompt, raw: bool = False, special: bool = False) -> list[int]:
        """The ids that :meth:`generate` gives the model for a prompt.

        Args:
            raw: a string is a text to continue, with no chat template. So it is if there is none.
            special: the same, and control tokens in it, such as ``<|im_start|>``, are read.
                Otherwise no text becomes one.
        """
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        items = _as_list("prompt", prompt, "a string, a list of messages or a list of token ids")
        if not items or not isinstance(items[0], Mapping):
            return self._check_ids("prompt", items)
        codec, name = self._model.codec, self._model.name
        if codec is None:
            raise ValueError(f"{name} has no tokenizer; give the prompt as token ids (--tokens)")
        if codec.has_chat_template and not (raw or special):
            return self._check_ids("prompt", codec.encode_chat(items, self.context))
        match items:
            case [{"role": "user", "content": str(text)}]:
                return self._check_ids("prompt", codec.encode_raw(text, special, self.context))
        cause = (
            "a raw prompt is"
            if codec.has_chat_template
            else f"{name} has no chat template, so it takes"
        )
        raise ValueError(f"{cause} one text, with no system prompt or turns")

    def logits(self, ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """The logits after each of ``ids``: float32 ``[len(ids), vocabulary]``."""
        tokens = self._check_ids("ids", _as_list("ids", ids, "a list of token ids"))
        if not 0 < len(tokens) <= self.context:
            raise ValueError(
                f"ids has {len(tokens)} tokens, but must have from 1 to the context, {self.context}"
            )
        self._scheduler.run([job := Scoring(tokens)])
        return job.logits()

    def export(self, path: PathLike, device: str = "cpu") -> None:
        """Writes a .pte that also holds the tokenizer, chat template, stops and penalties.

        Args:
            device: ``"cpu"``, ``"cuda"`` or ``"metal"``. Exporting needs no GPU. Where there is
                none, the program runs on the CPU, and says so.
        """
        place = check_export_device(device)
        export_text_model(self._model, Path(path).expanduser(), self.export_context, place)

    def _begin(self, prompt: Prompt) -> Generation:
        ids = self.encode(prompt)
        self._model.check_prompt(ids)
        return Generation(ids, load_seconds=self._load_seconds)

    def _pieces(self, answer: StreamedAnswer) -> Generator[str, None, None]:
        with self._scheduler.serving([answer]):
            while True:
                self._scheduler.wait(answer.has_news)
                if answer.taken == len(answer.pieces):
                    break
                answer.taken += 1
                yield answer.pieces[answer.taken - 1]
        if answer.error is not None:
            raise answer.error

    def _check_ids(self, name: str, ids: list[Any]) -> list[int]:
        ids = [token.tolist() if hasattr(token, "tolist") else token for token in ids]
        for token in ids:
            if isinstance(token, bool) or not hasattr(token, "__index__"):
                raise TypeError(f"{name} must hold token ids, got {token!r:.80}")
            if not 0 <= token < self.vocabulary_size:
                raise ValueError(
                    f"{name}: token {token} is outside the vocabulary of {self.vocabulary_size}"
                )
        return list(map(operator.index, ids))


LanguageModel.__module__ = "opkiln"


def parts_of(model: LanguageModel) -> tuple[TextModel, Scheduler]:
    """For the server and the benchmarks, which make jobs of their own."""
    return model._model, model._scheduler


def is_program(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".pte"


def _open(
    source: Any,
    device: Any,
    context: int | None,
    cache_dtype: torch.dtype,
    tokenizer: Any,
    adapter: PathLike | None,
    mmap: bool,
    scheme: dict[str, Any],
) -> TextModel:
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, type) or not hasattr(source, "can_generate"):
            raise TypeError(
                "source must be a path, a hub id or a transformers model, "
                f"got {type(source).__name__}"
            )
        place = source.device if device is None else check_device("device", device)
        return open_transformers_model(
            source, tokenizer, adapter, place, context, cache_dtype, scheme
        )
    if tokenizer is not None:
        raise ValueError(f"tokenizer is for a transformers model; {source} uses its own")
    place = check_device("device", device or "cpu")
    if not is_program(source):
        return open_checkpoint(source, adapter, place, context, cache_dtype, scheme)
    if adapter is not None:
        raise ValueError(f"{source} takes no adapter; give it to the export")
    if scheme or place.type != "cpu" or cache_dtype != torch.float16:
        raise ValueError(f"{source} has the device and the quantization of its export")
    model = open_program(Path(source).expanduser(), mmap)
    model.decoder.context = check_integer(
        "context", context or model.decoder.context, 1, model.decoder.context
    )
    return model


def _as_list(name: str, items: Any, wanted: str) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if isinstance(items, str | bytes) or not isinstance(items, Sequence):
        raise TypeError(f"{name} must be {wanted}, got {type(items).__name__}")
    return list(items)
