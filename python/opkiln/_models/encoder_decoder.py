"""A transformers encoder-decoder model as two modules for export, which share buffers.

``Encode`` leaves each layer's cross-attention keys and values in the buffers, and ``Decode`` takes
one token. Both run the model's own forward, so they know no family.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import cache_utils


def _forward(
    model: Any, hidden: torch.Tensor, token: torch.Tensor, cache: Any, **masks: Any
) -> Any:
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(
        encoder_outputs=(hidden,), decoder_input_ids=token, use_cache=True, **{name: cache}, **masks
    )


def _first_step(model: Any, source: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The encoder's result, and the cache after one token."""
    hidden = model.get_encoder()(source)[0]
    cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
    _forward(model, hidden, torch.zeros(1, 1, dtype=torch.int64), cache)
    return hidden, cache


class State(nn.Module):
    """The buffers. Their values at export don't matter, since each is written before it counts."""

    def __init__(
        self, model: Any, source: torch.Tensor, max_source: int | None, max_tokens: int
    ) -> None:
        """``source`` is an example. If ``max_source`` is None, every source has its length."""
        super().__init__()
        hidden, cache = _first_step(model, source)
        self.max_tokens = max_tokens
        self.hidden_shape = (1, max_source or hidden.shape[1], hidden.shape[2])
        self.hidden_dtype = hidden.dtype
        self.own = _buffers_like(cache.self_attention_cache, max_tokens)
        self.cross = _buffers_like(cache.cross_attention_cache, self.hidden_shape[1])
        seen = None if max_source is None else torch.ones(1, 1, 1, max_source, dtype=torch.bool)
        self.register_buffer("seen", seen)


def _buffers_like(cache: Any, length: int) -> nn.ModuleList:
    layers = nn.ModuleList(nn.Module() for _ in cache.layers)
    for layer, filled in zip(layers, cache.layers, strict=True):
        for name, like in (("key", filled.keys), ("value", filled.values)):
            layer.register_buffer(name, like.new_zeros(*like.shape[:2], length, like.shape[3]))
    return layers


class _Method(nn.Module):
    def __init__(self, model: Any, state: State) -> None:
        super().__init__()
        self.model: Any = model
        self.state: Any = state


class Encode(_Method):
    def forward(self, source: torch.Tensor) -> torch.Tensor:
        """Returns the number of positions that the decoder will attend to."""
        # Export drops all of the decoder's step that these keys and values don't need.
        hidden, cache = _first_step(self.model, source)
        length = hidden.shape[1]
        for layer, filled in zip(self.state.cross, cache.cross_attention_cache.layers, strict=True):
            layer.key.index_copy_(2, torch.arange(length), filled.keys)
            layer.value.index_copy_(2, torch.arange(length), filled.values)
        if self.state.seen is not None:
            self.state.seen.copy_(torch.arange(self.state.seen.shape[-1]) < length)
        return torch.full((1,), length)


class Decode(_Method):
    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        """The float32 logits after ``token``, which is ``[1, 1]``, at ``position``, ``[1]``."""
        state = self.state
        cache = cache_utils.EncoderDecoderCache(
            cache_utils.DynamicCache(), cache_utils.DynamicCache()
        )
        cache.self_attention_cache = _OwnCache(state.own, position)
        cross = [SimpleNamespace(keys=it.key, values=it.value) for it in state.cross]
        cache.cross_attention_cache.layers = cross
        cache.is_updated = dict.fromkeys(range(len(cross)), True)
        # Fixed shapes, and masks. The fused attention doesn't read the keys that those hide.
        past = (torch.arange(state.max_tokens) <= position).view(1, 1, 1, -1)
        masks = {"decoder_attention_mask": past, "attention_mask": state.seen}
        if self.model.config._attn_implementation == "eager":
            masks = {name: _additive(mask, state.hidden_dtype) for name, mask in masks.items()}
        unread = torch.zeros(state.hidden_shape, dtype=state.hidden_dtype)
        return _forward(self.model, unread, token, cache, **masks).logits[0, 0].float()


def _additive(mask: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    return None if mask is None else torch.where(mask, 0, torch.finfo(dtype).min).to(dtype)


class _OwnCache(cache_utils.Cache):  # type: ignore[misc]
    """The decoder's self-attention cache, as the model sees it in one step."""

    def __init__(self, buffers: nn.ModuleList, position: torch.Tensor) -> None:
        super().__init__(layers=[])
        self._buffers: Any = buffers
        self._position = position

    def __len__(self) -> int:
        return len(self._buffers)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer, at = self._buffers[layer_idx], self._position
        return layer.key.index_copy_(2, at, keys), layer.value.index_copy_(2, at, values)

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self._position[0]
