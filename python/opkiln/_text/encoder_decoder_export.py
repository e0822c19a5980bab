"""Writes an encoder-decoder model as a .pte that generates."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from opkiln._base.checks import check_integer
from opkiln._base.files import PathLike, check_writable
from opkiln._checkpoints.destination import check_spares_sources
from opkiln._checkpoints.origin import source_of
from opkiln._executorch.failures import explaining
from opkiln._executorch.inference import for_inference
from opkiln._executorch.saving import save_program
from opkiln._executorch.shared_state import lower_methods
from opkiln._ops import native
from opkiln._text import encoder_decoder as names

_DEFAULT_LENGTH = 512
_MOST_LENGTH = 2**16
_TRIAL_LENGTH = 5
# Of the norm of a token's logits. It is for a wrong program, and leaves room for int8 activations.
_MOST_DIFFERENCE = 0.1


def export_encoder_decoder(
    model: Any, path: PathLike, max_source: int | None = None, max_tokens: int | None = None
) -> None:
    """Exports a transformers encoder-decoder model, for :class:`EncoderDecoder` to generate from.

    The program is tried against the model first. A failure is a ValueError, and any old file stays.

    Args:
        model: such as a ``WhisperForConditionalGeneration`` or a ``T5ForConditionalGeneration``,
            on the CPU. Call :func:`quantize_` on it first. It is left as it was.
        path: the .pte to write.
        max_source: the most ids that the encoder takes; by default 512. Whisper's length is fixed.
        max_tokens: the most that the decoder holds; by default 512, or the model's own limit.
    """
    from opkiln._models.encoder_decoder import Decode, Encode, State

    native.executorch_adapter()
    name, path = type(model).__name__, Path(path)
    is_suitable = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if not is_suitable or not model.can_generate():
        raise TypeError(f"model must be a transformers encoder-decoder that generates, got {name}")
    if model.device.type != "cpu":
        raise ValueError(f"model must be on the CPU, got {model.device}")
    check_writable(path)
    check_spares_sources(path, filter(None, [source_of(model)]))
    max_tokens = _length("max_tokens", max_tokens, model.config, "max_target_positions")
    source, max_source = _example_source(model, max_source)
    constants = _constants(model.generation_config, max_tokens)
    constants[names.SOURCE_SHAPE] = [1, max_source] if max_source else list(source.shape)
    sizes = max_source and ({1: torch.export.Dim("source", min=1, max=max_source)},)
    step = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)

    with for_inference(model):
        with explaining(f"torch.export can't trace {name}"):
            state = State(model, source, max_source, max_tokens)
            methods = {
                "encode": torch.export.export(
                    Encode(model, state), (source,), dynamic_shapes=sizes
                ),
                "decode": torch.export.export(Decode(model, state), step),
            }
        with explaining(f"ExecuTorch can't lower {name}"):
            serialized = lower_methods(methods, {"decode"}, constants)
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            save_program(serialized, trial := Path(folder) / "trial.pte")
            program = names.EncoderDecoder(trial, mmap=True)
            # A shorter source must not see what the first one left.
            for tried in (source, source[:, :1]) if max_source else (source,):
                _compare(model, program, tried)
    save_program(serialized, path)


def _length(name: str, given: int | None, config: Any, setting: str) -> int:
    limit = getattr(config, setting, None) or getattr(config, "max_position_embeddings", None)
    most = min(limit or _MOST_LENGTH, _MOST_LENGTH)
    return check_integer(name, min(_DEFAULT_LENGTH, most) if given is None else given, 2, most)


def _example_source(model: Any, max_source: int | None) -> tuple[torch.Tensor, int | None]:
    """Also returns the greatest length of one, or None if that is fixed."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        most = _length("max_source", max_source, config, "max_source_positions")
        shape = (1, min(_TRIAL_LENGTH, most))
        return torch.randint(min(config.vocab_size, 1000), shape, generator=generator), most
    if config.model_type != "whisper":
        raise ValueError(f"model must take input_ids or be Whisper, got {type(model).__name__}")
    if max_source is not None:
        raise ValueError("max_source must be None for Whisper, whose input has one length")
    shape = (1, config.num_mel_bins, 2 * config.max_source_positions)  # type: ignore[assignment]
    return torch.randn(shape, generator=generator).to(model.dtype), None


def _constants(settings: Any, max_tokens: int) -> dict[str, Any]:
    def setting(name: str) -> Any:
        return getattr(settings, name, None)

    if setting("decoder_start_token_id") is None:
        raise ValueError("the model's generation_config must have a decoder_start_token_id")
    prompt = [setting("decoder_start_token_id"), setting("forced_bos_token_id")]
    languages = list((setting("lang_to_id") or {}).values())
    if languages:
        prompt += [names.DETECTED_LANGUAGE, (setting("task_to_id") or {}).get("transcribe")]
    prompt = [it for it in (*prompt, setting("no_timestamps_token_id")) if it is not None]
    check_integer("max_tokens", max_tokens, len(prompt) + 1, _MOST_LENGTH)
    stop = setting("eos_token_id")
    lists = {
        names.PROMPT: prompt,
        names.LANGUAGES: languages,
        names.SUPPRESSED: setting("suppress_tokens"),
        names.SUPPRESSED_FIRST: setting("begin_suppress_tokens"),
        names.STOP_TOKENS: [stop] if isinstance(stop, int) else stop,
    }
    return {names.MAX_TOKENS: max_tokens} | {name: list(it) for name, it in lists.items() if it}


def _compare(model: Any, program: names.EncoderDecoder, source: torch.Tensor) -> None:
    length = min(_TRIAL_LENGTH, program.max_tokens)
    ids = [model.generation_config.decoder_start_token_id, *range(1, length)]
    expected = (
        model(source, decoder_input_ids=torch.tensor([ids]), use_cache=False).logits[0].float()
    )
    errors = (program.logits(source, ids) - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.max() <= _MOST_DIFFERENCE:
        raise ValueError(
            f"the program does not match {type(model).__name__}: its logits are off by "
            f"{errors.max():.0%}. Nothing was written."
        )
