"""A model whose cache is not just keys and values, such as Mamba, over transformers' own cache."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from opkiln._models.decoder import Batch, Cache
from opkiln._models.generic import GenericDecoder, has_plain_cache

# What follows a prompt's first piece may have to go one token at a time, so that piece is long.
_FIRST_PIECE = 2048
_STATES = ("conv_states", "recurrent_states")


@dataclasses.dataclass
class _Held:
    """transformers' cache, and the tokens that it has seen."""

    cache: Any
    tokens: torch.Tensor


class StatefulDecoder(GenericDecoder):
    """A cache's one tensor is its text, which is computed again if a step goes back in it."""

    max_rewind = 0

    def _prepare(self) -> None:
        self._takes_pieces = False
        zero = torch.zeros(1, dtype=torch.int64)
        self._rotate_for(1)
        logits, cache = self._feed(zero, 0, None, 1)
        self.vocabulary_size = logits.shape[-1]
        self._takes_pieces = self._reads_its_state()
        if not self._takes_pieces:
            self.max_tokens = self.context if cache is None else min(_FIRST_PIECE, self.context)

    def as_module(self, context: int) -> NoReturn:
        raise _cannot_export(self.model)

    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        return [torch.zeros(1, capacity, dtype=torch.int64)]

    def fork(self, cache: Cache, length: int) -> Cache:
        other = super().fork(cache, length)
        other.prepared = copy.deepcopy(cache.prepared)
        return other

    def _make_room(self, cache: Cache, length: int) -> None:
        held = cache.prepared
        super()._make_room(cache, length)
        cache.prepared = held

    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        text = cache.tensors[0][0, : position + len(tokens)]
        text[position:] = torch.tensor(tokens)
        held, cache.prepared = cache.prepared, None  # An interrupted step leaves it half written.
        goes_on = held and held.cache is not None and torch.equal(held.tokens, text[:position])
        # Many tokens, one at a time, would take longer than the whole text at once.
        is_slow = not self._takes_pieces and len(text) <= min(
            8 * (len(tokens) - 1), self.max_tokens
        )
        start, theirs = (position, held.cache) if goes_on and not is_slow else (0, None)
        first_wanted, found = position + (rows[0] if rows else len(tokens) - 1), []
        while start < len(text):
            count = self.max_tokens if start == 0 or self._takes_pieces else 1
            end = min(start + count, len(text))
            logits, theirs = self._feed(text[start:end], start, theirs, max(end - first_wanted, 1))
            found += [logits[first_wanted - end :]] if end > first_wanted else []
            start = end
        cache.prepared = _Held(theirs, text.clone())
        return torch.cat(found)[[row - len(tokens) for row in rows]].float()

    def _feed(
        self, tokens: torch.Tensor, start: int, cache: Any, last: int
    ) -> tuple[torch.Tensor, Any]:
        """With no cache, the model makes its own."""
        positions = torch.arange(start, start + len(tokens), device=self.model.device)
        with torch.inference_mode(), self._without_autocast():
            output = self._forward(tokens[None].to(self.model.device), positions, cache, last)
        return output.logits[0], output.get(self._cache_name)

    def _reads_its_state(self) -> bool:
        """For several tokens, Mamba's forward starts from zero, whatever its cache holds."""
        tokens = torch.arange(1, 3) % self.vocabulary_size
        if self.context < 2 * len(tokens):
            return False
        self._rotate_for(2 * len(tokens))
        cache = self._feed(tokens, 0, None, 1)[1]

        def after_changing(kind: str) -> torch.Tensor | None:
            changed = copy.deepcopy(cache)
            own = (getattr(layer, kind, {}).values() for layer in getattr(changed, "layers", ()))
            states = [state for states in own for state in states if state is not None]
            with torch.inference_mode():
                for state in states:
                    state.fill_(1)
            return self._feed(tokens, 2, changed, 1)[0] if states else None

        found = [it for it in map(after_changing, _STATES) if it is not None]
        usual = self._feed(tokens, 2, cache, 1)[0] if found else None
        return usual is not None and not any(torch.equal(it, usual) for it in found)

    def _in_pieces(self, tokens: list[int], half: int) -> torch.Tensor:
        """Another text comes between the steps, which shows any state outside the cache."""
        caches, found = [Cache()], []
        self.step(Batch.of(tokens[:half], 0), caches)
        for at in range(half, len(tokens)):
            self.step(Batch.of(tokens[::-1], 0), [Cache()])
            found.append(self.step(Batch.of([tokens[at]], at), caches))
        return torch.cat(found)


def check_exportable(model: nn.Module) -> None:
    """For a model that is not fused."""
    if not has_plain_cache(model):
        raise _cannot_export(model)


def _cannot_export(model: nn.Module) -> ValueError:
    return ValueError(
        f"can't export {type(model).__name__}, which is not fused and has no plain cache of keys "
        "and values; it generates only in PyTorch"
    )
