"""Any transformers causal language model as a decoder: its own forward, over a cache of ours."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import cache_utils

from opkiln._models.decoder import Batch, Cache, UnpagedDecoder
from opkiln._models.rope_tables import install_rope_tables
from opkiln._ops import torch_internals

# A program plans its memory for the longest call, and attention's scores grow with it.
_MAX_TOKENS = 256
# Far above what rounding does to the logits of a deep model, even with int8 activations.
_MOST_DIFFERENCE = 0.2
_KEY_VALUE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}


def has_plain_cache(model: Any) -> bool:
    """Whether it keeps only keys and values, in the cache that it is given."""
    takes_one = {"cache", "past_key_values"} & set(inspect.signature(model.forward).parameters)
    if not takes_one or not model._supports_default_dynamic_cache():
        return False
    layers = cache_utils.DynamicCache(config=model.config).layers
    return all(type(layer).__name__ in _KEY_VALUE_LAYERS for layer in layers)


class _CacheView(cache_utils.Cache):  # type: ignore[misc]
    """What the model sees of the cache in one call.

    A sliding window is left to the model's mask, so each key stays at its position.
    """

    def __init__(self, stored: dict[int, Any], positions: torch.Tensor, start: Any) -> None:
        super().__init__(layers=[])
        self._stored, self._positions = stored, positions
        self._start, self._end = start, start + positions.shape[0]

    @property
    def is_compileable(self) -> bool:
        return False

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        key_cache, value_cache = self._stored[layer_idx]
        key_cache.index_copy_(2, self._positions, keys)
        value_cache.index_copy_(2, self._positions, values)
        return key_cache.narrow(2, 0, self._end), value_cache.narrow(2, 0, self._end)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._end, 0


class GenericDecoder(UnpagedDecoder):
    def __init__(self, model: Any, context: int, why_not_fused: str) -> None:
        """It changes the model's mode and its RoPE modules, so give it a copy of a user's."""
        vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
        super().__init__(context, vocabulary_size, _MAX_TOKENS, _MAX_TOKENS)
        self.why_not_fused = why_not_fused
        self.model = model.eval()
        self._accepted = set(inspect.signature(model.forward).parameters)
        # RoBERTa and its kin count from their padding's id, and do that themselves.
        if any(hasattr(it, "create_position_ids_from_input_ids") for it in model.modules()):
            self._accepted.discard("position_ids")
        own = (name for name in ("cache", "state") if name in self._accepted)
        self._cache_name = next(own, "past_key_values")
        self._rope_tables, self.rope_switch = install_rope_tables(model)
        with self._without_autocast():
            self._prepare()
            reason = self._why_not_in_pieces()
        if reason:
            raise ValueError(f"can't generate with {type(model).__name__}: {reason}")

    def _prepare(self) -> None:
        self._layers = self._probe(1)

    def as_module(self, context: int) -> nn.Module:
        """For export: ``forward`` of ``[1, T]`` tokens and a position, with a cache in buffers."""
        self._probe(context)  # It fills the RoPE tables, which can't be done while tracing.
        return _Program(self, context)

    def empty_state(self, capacity: int) -> list[torch.Tensor]:
        likes = (like for pair in self._layers.values() for like in pair)
        return [like.new_empty(like.shape[1], capacity, like.shape[3]) for like in likes]

    def logits(
        self, tokens: torch.Tensor, start: Any, state: Sequence[torch.Tensor], last: int
    ) -> torch.Tensor:
        """Those after the ``last`` of ``tokens``, which are ``[1, T]``."""
        positions = torch.arange(tokens.shape[1], device=tokens.device) + start
        stored = dict(zip(self._layers, zip(state[::2], state[1::2], strict=True), strict=True))
        cache = _CacheView(stored, positions, start)
        return self._forward(tokens, positions, cache, last).logits[0]

    def _make_room(self, cache: Cache, length: int) -> None:
        super()._make_room(cache, length)
        self._rotate_for(length)

    def _run(
        self, tokens: Sequence[int], position: int, rows: list[int], cache: Cache
    ) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self.model.device)
        last = len(tokens) - rows[0] if rows else 1
        with torch.no_grad(), self._without_autocast():
            logits = self.logits(ids, position, [it[None] for it in cache.tensors], last)
        return logits[[row - len(tokens) for row in rows]].float()

    def _without_autocast(self) -> Any:
        """The cache outlives the caller's mode, and has one dtype."""
        return torch.autocast(self.model.device.type, enabled=False)

    def _rotate_for(self, length: int) -> None:
        is_short = self.rope_switch is not None and length <= self.rope_switch
        for table in self._rope_tables:
            table.length = min(self.rope_switch or 0, self.context) if is_short else self.context

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor, cache: Any, last: int) -> Any:
        optional = {"position_ids": positions[None], "logits_to_keep": last}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        arguments |= {} if cache is None else {self._cache_name: cache}
        return self.model(input_ids=tokens, use_cache=True, **arguments)

    def _in_pieces(self, tokens: list[int], half: int) -> torch.Tensor:
        """The logits after each token from ``half`` on."""
        caches = [Cache()]
        self.step(Batch.of(tokens, 0), caches)  # Going back also shows any state of its own.
        return self.step(Batch.of(tokens[half:], half, len(tokens) - half), caches)

    @torch.no_grad()
    def _why_not_in_pieces(self) -> str | None:
        """A model may count positions or mask in a way of its own, so a few tokens are tried."""
        tokens = [(5 + 7 * at) % self.vocabulary_size for at in range(min(6, self.context))]
        self._rotate_for(len(tokens))

        def whole(ids: list[int]) -> torch.Tensor:
            text = torch.tensor([ids], device=self.model.device)
            return self.model(input_ids=text, use_cache=False).logits[0].float()

        expected = whole(tokens)
        if not getattr(self.model.config, "is_decoder", True):  # Many decoders leave it False.
            first = whole(tokens[:1] * len(tokens))[0]
            if (first - expected[0]).norm() > 1e-5 * first.norm():
                return "its config has is_decoder: false, so its tokens see later ones"
        try:
            found = self._in_pieces(tokens, half := len(tokens) // 2)
        except (AssertionError, IndexError, RuntimeError) as error:
            return f"it can't take a text in pieces ({error})"
        errors = (found - expected[half:]).norm(dim=1) / expected[half:].norm(dim=1)
        if errors.median() > _MOST_DIFFERENCE:
            return "it gives other logits for a text in pieces than for the whole"
        return None

    def _probe(self, length: int) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """Runs one token of a text of ``length``, to see which layers keep keys and values."""
        self._rotate_for(length)
        cache = cache_utils.DynamicCache(config=self.model.config)
        zero = torch.zeros(1, dtype=torch.int64, device=self.model.device)
        with torch.no_grad():
            self.vocabulary_size = self._forward(zero[None], zero, cache, 1).logits.shape[-1]
        filled = {
            index: (layer.keys, layer.values)
            for index, layer in enumerate(cache.layers)
            if getattr(layer, "keys", None) is not None
        }
        if not filled:
            raise ValueError(
                f"can't generate with {type(self.model).__name__}: it leaves its cache empty"
            )
        return filled


class _Program(nn.Module):
    def __init__(self, decoder: GenericDecoder, context: int) -> None:
        super().__init__()
        self.model = decoder.model
        self.cache = nn.Module()
        for index, tensor in enumerate(decoder.empty_state(context)):
            self.cache.register_buffer(f"part{index}", tensor.new_zeros(1, *tensor.shape))
        self._logits, self._context = decoder.logits, context

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        # Only the filled part is read, so a step costs what the text so far does.
        start: Any = position.item()
        torch_internals.check(start >= 0)
        torch_internals.check(start < self._context)
        torch_internals.check(start + tokens.shape[1] <= self._context)
        return self._logits(tokens, start, list(self.cache.buffers()), 1)[-1].float()
