"""A language model's examples: windows of a text, or of one that the model writes."""

import inspect
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln._base.limits import MIN_CALIBRATION_TOKENS
from opkiln._base.progress import steps
from opkiln._quant.calibrate.examples import Example
from opkiln._quant.calibrate.openings import OPENINGS
from opkiln._quant.calibrate.settings import TextEncoder

_WINDOW = 512
_CHARACTERS_PER_TOKEN = 64  # Far more than text takes, so that a huge file is never read whole.
_PASSAGE = 128  # Short passages cover more subjects than long ones, and cost less to write.
_PASSAGES_AT_ONCE = 32
_FREE = -1  # In a prompt, a place for the model to fill.


def is_text(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str) for item in data)
    return isinstance(data, str | os.PathLike)


def _context(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    return min(getattr(config, "max_position_embeddings", None) or _WINDOW, _WINDOW)


def _vocabulary(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def _read(data: Any, most_characters: int) -> str:
    if not isinstance(data, os.PathLike):
        return (data if isinstance(data, str) else "\n\n".join(data))[:most_characters]
    try:
        with Path(data).expanduser().open(encoding="utf-8-sig") as file:
            return file.read(most_characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{data}: it is not UTF-8 text: {error}") from None


def _windows(model: Any, ids: list[int], start: Sequence[int], tokens: int) -> list[Example]:
    """Spread evenly over ``ids``."""
    length = min(_context(model) - len(start), tokens)
    pieces = [ids[first : first + length] for first in range(0, len(ids), length)]
    count = min(-(-tokens // length), len(pieces))
    chosen = (pieces[index * len(pieces) // count] for index in range(count))
    return [Example((torch.tensor([[*start, *piece]]),), {}, True) for piece in chosen]


def text_examples(
    model: Any, data: Any, tokenizer: TextEncoder | None, tokens: int
) -> list[Example]:
    if tokenizer is None:
        raise ValueError(
            "calibration: text needs a tokenizer, and this model came with none; "
            'pass token ids, or "self"'
        )
    ids = tokenizer.encode_text(_read(data, tokens * _CHARACTERS_PER_TOKEN))
    if len(ids) < MIN_CALIBRATION_TOKENS:
        name = data if isinstance(data, os.PathLike) else "the text"
        hint = "; to read a file, pass a Path" if isinstance(data, str) else ""
        raise ValueError(
            f"calibration: {name} is too short: it holds {len(ids)} tokens, and at least "
            f"{MIN_CALIBRATION_TOKENS} are needed{hint}"
        )
    if (greatest := max(tokenizer.start_tokens + ids)) >= _vocabulary(model):
        raise ValueError(f"calibration: the tokenizer gives {greatest}, which the model lacks")
    return _windows(model, ids, tokenizer.start_tokens, tokens)


def written_examples(
    model: Any, tokenizer: TextEncoder | None, tokens: int, generator: torch.Generator
) -> list[Example]:
    """The model continues openings of many kinds of text, and random tokens, at temperature 1."""
    start = tokenizer.start_tokens if tokenizer else []
    length = min(_PASSAGE, _context(model) - len(start))
    prompts = torch.full((-(-tokens // length), len(start) + length), _FREE)
    prompts[:, : len(start)] = torch.tensor(start)
    openings = prompts[:, len(start) :]
    openings[:, 0] = torch.randint(_vocabulary(model), (len(prompts),), generator=generator)
    bos = getattr(model.generation_config, "bos_token_id", None)
    if not start and isinstance(bos, int) and 0 <= bos < _vocabulary(model):
        openings[::8, 0] = bos  # A chat model goes on from there with a conversation.
    if tokenizer is not None:
        # A quarter stay random, for a model of other languages and subjects.
        rows = (row for index, row in enumerate(openings) if index % 4)
        order = torch.randperm(len(OPENINGS), generator=generator).tolist()
        for row, index in zip(rows, itertools.cycle(order)):
            ids = tokenizer.encode_text(OPENINGS[index])[: length // 2]
            if all(it < _vocabulary(model) for it in ids):
                row[: len(ids)] = torch.tensor(ids)
    batches = steps(prompts.split(_PASSAGES_AT_ONCE), "Writing text", "batch")
    passages = [_continue(model, it, len(start) + 1, generator)[:, len(start) :] for it in batches]
    return _windows(model, torch.cat(passages).flatten().tolist(), start, tokens)


def _continue(
    model: Any, prompts: torch.Tensor, known: int, generator: torch.Generator
) -> torch.Tensor:
    """Fills the free places of ``prompts``, which come after the first ``known``.

    Not by ``model.generate``, which follows the model's settings and the global seed.
    """
    ids, cache = prompts[:, :known].to(model.device), None
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for given in prompts[:, known:].to(model.device).T[..., None]:
        if cache is None:
            output = model(ids, use_cache=True)
        else:
            output = model(ids[:, -1:], use_cache=True, **{name: cache})
        cache = getattr(output, name, None)
        sums = output.logits[:, -1].float().softmax(dim=1).cumsum_(dim=1)
        draws = torch.rand(len(ids), 1, generator=generator).to(sums.device) * sums[:, -1:]
        drawn = torch.searchsorted(sums, draws).clamp_(max=sums.shape[1] - 1)
        ids = torch.cat([ids, torch.where(given == _FREE, drawn, given)], 1)
    return ids.cpu()
