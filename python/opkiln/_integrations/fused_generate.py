"""Runs transformers' own ``generate`` over the fused path.

Its loop, logits processors, stopping criteria and streamers stay. For the length of one call they
see a copy of the model whose ``forward`` is a step of the decoder.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from opkiln._base.limits import MAX_CONTEXT
from opkiln._models.build import why_not_causal
from opkiln._models.caches import Pool
from opkiln._models.families import spec_of
from opkiln._models.families.unmodified import drops_values
from opkiln._models.fused import FusedDecoder
from opkiln._models.spec import NotFusable
from opkiln._ops import torch_internals
from opkiln._text.jobs import Continuation
from opkiln._text.scheduler import Scheduler

# generate's own arguments that replace its loop.
_OTHER_LOOPS = ("assistant_model", "custom_generate", "synced_gpus")
# Those of forward that a step serves, beside the cache.
_SERVED = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "return_dict",
    "tokenizer",  # It is for stop_strings, but transformers also passes it on.
}
# Fusing moves weights, and a cache serves only the decoder that first had it.
_FUSING = threading.RLock()


def fuse_(model: Any) -> Any:
    """Makes ``model.generate`` run on the fused path, on the same weights, and returns the model.

    A model or a call that the fused path can't serve runs as before, with one warning that says
    why. Nothing else changes: ``model(...)`` is still transformers' forward.
    """
    if not all(hasattr(model, name) for name in ("generate", "generation_config", "modules")):
        raise TypeError(
            f"model must be a transformers model that generates, got {type(model).__name__}"
        )
    if not isinstance(model.generate, FusedGenerate):
        # A wrapper, as from torch.compile, hands out the method of the model that it holds.
        is_own = "generate" in vars(model) or hasattr(type(model), "generate")
        owner = model if is_own else getattr(model.generate, "__self__", model)
        owner.generate = FusedGenerate(owner)
    with _FUSING:
        model.generate.decoder()
    return model


class FusedGenerate:
    """Stands in a model as its ``generate``."""

    def __init__(self, model: Any) -> None:
        self._model = model
        is_plain = "generate" not in vars(model) and hasattr(type(model), "generate")
        self._own = None if is_plain else model.generate
        self.__name__ = "generate"
        self._warned: set[str] = set()
        self._fingerprint: list[Any] | None = None
        self._decoder: FusedDecoder | None = None
        self._idle: list[Scheduler] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has other weights, so it is fused again when it generates."""
        return vars(self) | {"_fingerprint": None, "_decoder": None, "_idle": []}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or type(self._model).generate.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _FUSING:
            decoder, idle = self.decoder(), self._idle
        if decoder is None:
            return self.__wrapped__(*args, **kwargs)
        if reason := self._why_not_served(args, kwargs):
            self.warn(reason)
            return self.__wrapped__(*args, **kwargs)
        # Each call has a scheduler to itself. One is kept for the next, which may begin with the
        # same tokens.
        with _FUSING:
            scheduler = idle.pop() if idle else _scheduler_for(decoder)
        is_seen = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
        forward = _Forward(self._model, decoder, scheduler, is_seen, self.warn)
        twin = object.__new__(type(self._model))
        vars(twin).update(vars(self._model), forward=forward)
        del twin.generate
        # Every step asks for the device, which is found by a walk to the first parameter.
        parameters = list(self._model.parameters())
        twin.parameters = lambda: iter(parameters)
        if hasattr(self._model.config, "original_max_position_embeddings"):
            twin.prepare_inputs_for_generation = _keeping_an_empty_cache(twin)
        try:
            result = twin.generate(*args, **kwargs)
            if is_seen or not isinstance(result, torch.Tensor):
                forward.fill_their_cache()
            return result
        finally:
            forward.serving.close()
            with _FUSING:
                if idle:
                    idle.pop().pool.forget()
                idle.append(scheduler)

    def decoder(self) -> FusedDecoder | None:
        """That of the model as it is now, which may have been changed, cast or moved."""
        if self._fingerprint != _fingerprint(self._model):
            self._decoder, self._idle = None, []
            try:
                if self._own is not None:
                    raise NotFusable("its generate is patched")
                spec = spec_of(self._model)
                if reason := why_not_causal(self._model):
                    raise NotFusable(reason)
                self._decoder = FusedDecoder(spec, MAX_CONTEXT, narrows=False)
            except NotFusable as reason:
                self.warn(f"{type(self._model).__name__} is not fused: {reason}")
            self._fingerprint = _fingerprint(self._model)
        return self._decoder

    def warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"opkiln: generate runs as before, because {reason}", stacklevel=4)

    def _why_not_served(self, args: Any, kwargs: dict[str, Any]) -> str | None:
        given = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
        for name in _OTHER_LOOPS:
            if given.get(name) not in (None, False):
                return f"the call has {name}"
        settings = copy.copy(self._model.generation_config)
        own = vars(given["generation_config"]) if given.get("generation_config") else {}
        vars(settings).update({name: it for name, it in own.items() if it is not None} | kwargs)
        if (mode := settings.get_generation_mode().value) not in ("greedy_search", "sample"):
            return f"the call asks for {mode.replace('_', ' ')}"
        for name in ("prefill_chunk_size", "token_healing"):
            if getattr(settings, name, None):
                return f"the call has {name}"
        return None


def _scheduler_for(decoder: FusedDecoder) -> Scheduler:
    """transformers' loop needs every sequence at each step, so none may wait."""
    return Scheduler(Pool(decoder), sys.maxsize, decoder.max_tokens)


def _keeping_an_empty_cache(model: Any) -> Callable[..., Any]:
    """Phi drops a cache that seems to be from before LongRoPE's switch.

    That of a served call stays empty, and the fused path makes the switch by itself.
    """
    from transformers import GenerationMixin

    @functools.wraps(own := model.prepare_inputs_for_generation)
    def prepare(*args: Any, **given: Any) -> Any:
        cache = given.get("cache", given.get("past_key_values"))
        if cache is None or cache.get_seq_length() > 0:
            return own(*args, **given)
        return GenerationMixin.prepare_inputs_for_generation(model, *args, **given)

    return prepare


def _fingerprint(model: Any) -> list[Any]:
    """Changes with all that a decoder was made from."""
    parts: list[Any] = [dict(vars(model.config))]
    for module in model.modules():
        hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
        own = vars(module)
        parts += [id(module), type(module), hooks, "forward" in own, own.get("activations")]
        parts.append(drops_values(module))
    parameters, device = list(model.parameters()), model.device
    for tensor in itertools.chain(parameters, model.buffers()):
        parts += [
            tensor.data_ptr(),
            0 if tensor.is_inference() else torch_internals.version_of(tensor),
        ]
    # A decoder holds copies of gains, biases and filters, and a write through .data has no version.
    small = (it for it in parameters if it.dim() == 1 or (it.dim() == 3 and it.shape[1] == 1))
    vectors = [it.detach().flatten() for it in small if it.device == device]
    if vectors and device.type != "meta":
        as_bytes = [it.contiguous().view(torch.uint8) for it in vectors]  # Autocast leaves these.
        parts.append(torch.cat(as_bytes).cpu().numpy().tobytes())
    return parts


class _Forward:
    """The model's forward within one call of generate. The prompt decides which one it is."""

    def __init__(
        self,
        model: Any,
        decoder: FusedDecoder,
        scheduler: Scheduler,
        keeps_all: bool,
        warn: Callable[[str], None],
    ) -> None:
        from transformers.modeling_outputs import CausalLMOutputWithPast

        self.serving = contextlib.ExitStack()
        self._scheduler, self._keeps_all = scheduler, keeps_all
        self.__signature__ = inspect.signature(model.forward)
        self._model, self._decoder, self._warn = model, decoder, warn
        self._cache_name = (
            "cache" if "cache" in self.__signature__.parameters else "past_key_values"
        )
        self._output = CausalLMOutputWithPast
        self._has_begun = False
        self._theirs: Any = None  # transformers' cache, which stays empty, if the call is served.
        self._jobs: list[Continuation] = []
        self._padding: list[int] = []

    def __call__(self, *args: Any, **given: Any) -> Any:
        if not self._has_begun:
            self._has_begun = True
            if reason := self._why_not_served(given):
                self._warn(reason)
            else:
                self._theirs = given[self._cache_name]
        if self._theirs is None or given.get(self._cache_name) is not self._theirs:
            return self._model.forward(*args, **given)
        rows = given["input_ids"].tolist()
        if self._jobs:
            for job, tokens in zip(self._jobs, rows, strict=True):
                job.add(tokens)
        else:
            self._padding = _padding_of(given).tolist()
            texts = (row[count:] for row, count in zip(rows, self._padding, strict=True))
            self._jobs = [Continuation(text, self._keeps_all) for text in texts]
            self.serving.enter_context(self._scheduler.serving(self._jobs))
        self._scheduler.wait(self._has_logits)
        parts = [job.logits for job in self._jobs]
        logits = parts[0][None] if len(parts) == 1 else torch.stack(parts)
        return self._output(logits=logits, **{self._cache_name: self._theirs})

    def _has_logits(self) -> bool:
        for job in self._jobs:
            if job.error is not None:
                raise job.error
        return all(job.is_paused for job in self._jobs)

    def fill_their_cache(self) -> None:
        """Then a caller that gets it back can read it, or go on from it."""
        rows = [self._decoder.read_cache(it.sequence.cache, len(it.text)) for it in self._jobs]
        for index, of_rows in enumerate(zip(*rows, strict=True)):
            pieces = zip(*of_rows, strict=True)
            if hasattr(layer := self._theirs.layers[index], "conv_states"):
                self._fill_recurrent(layer, *map(torch.stack, pieces))
            else:
                self._theirs.update(*map(self._stacked, pieces), index)

    def _fill_recurrent(self, layer: Any, history: torch.Tensor, *memory: torch.Tensor) -> None:
        # transformers keeps one more input, which no later token reads.
        inputs = torch.nn.functional.pad(history.mT, (1, 0))
        layer.update_conv_state(inputs.to(self._model.dtype))
        if hasattr(layer, "cumulative_length_linear"):  # transformers 5.17 has none.
            layer.cumulative_length_linear.fill_(self._padding[0] + len(self._jobs[0].text))
        for state in memory:
            layer.update_recurrent_state(state)

    def _stacked(self, parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Each sequence's keys or values, with zeros for its padding."""
        pairs = zip(parts, self._padding, strict=True)
        padded = [torch.nn.functional.pad(it, (0, 0, count, 0)) for it, count in pairs]
        return torch.stack(padded).to(self._model.dtype)

    def _why_not_served(self, given: dict[str, Any]) -> str | None:
        config = self._model.config
        settings = {
            name: getattr(config, name, None)
            for name in ("output_attentions", "output_hidden_states")
        }
        for name, value in (settings | given).items():
            # A model with a tower is given an empty dict of images and sounds.
            is_unset = value is None or value is False or (isinstance(value, dict) and not value)
            if name not in (*_SERVED, self._cache_name) and not is_unset:
                return f"the call has {name}"
        ids, theirs = given["input_ids"], given.get(self._cache_name)
        if type(theirs).__name__ != "DynamicCache" or not given.get("use_cache", True):
            return "the call asks for another kind of cache, or for none"
        if given[self._cache_name].get_seq_length() > 0:
            return "the call goes on from a cache"
        if ids.numel() == 0 or not 0 <= ids.min() <= ids.max() < self._decoder.vocabulary_size:
            return "the prompt is empty, or has a token outside the vocabulary"
        return _why_not_placed(given)


def _padding_of(given: dict[str, Any]) -> torch.Tensor:
    """How many tokens of each prompt are masked."""
    ids, mask = given["input_ids"], given.get("attention_mask")
    return ids.new_zeros(len(ids)) if mask is None else (mask == 0).sum(1)


def _why_not_placed(given: dict[str, Any]) -> str | None:
    """Each sequence must start at position 0, after any padding."""
    ids, mask, positions = (
        given["input_ids"],
        given.get("attention_mask"),
        given.get("position_ids"),
    )
    if mask is not None and mask.shape != ids.shape:
        return "the attention mask has another shape than the prompt"
    places = torch.arange(ids.shape[1], device=ids.device)
    expected = places - _padding_of(given)[:, None]
    is_text = expected >= 0
    if mask is not None and not (torch.equal(mask != 0, is_text) and is_text[:, -1].all()):
        return "a prompt is padded elsewhere than on its left"
    if ((places if positions is None else positions) != expected)[..., is_text].any():
        return "the call has position_ids"
    return None
