"""``quantize_``. It stands above the layers and the tokenizers, since calibration joins them."""

from typing import Any

from torch import nn

from opkiln._quant.calibrate.model import quantize_model
from opkiln._quant.levels import Levels
from opkiln._quant.model import Report
from opkiln._quant.multihead import split_attention
from opkiln._quant.rules import Policy, Rules
from opkiln._text.codecs import codec_of_model


def quantize_(
    model: nn.Module,
    bits: int = 4,
    group_size: int | None = 32,
    activations: str = "int8",
    symmetric: bool = True,
    rules: Rules | None = None,
    *,
    levels: Levels | None = None,
    calibration: Any = None,
    size_mb: float | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    tokenizer: Any = None,
) -> Report:
    """Quantizes every Linear and Embedding layer of ``model`` in place.

    Tied layers keep sharing one weight. The output layer of a transformers model, and an embedding
    tied to it, get at least 6 bits unless a rule names them. A bad argument or weight is refused
    before any layer changes.

    Args:
        model: any module, a lone ``nn.Linear`` too.
        bits, group_size, symmetric, levels: as for :func:`quantize_weight`.
        activations: as for :func:`linear`.
        rules: maps a pattern to the settings that differ for its layers, or to None to leave them:
            ``{"down_proj": {"bits": 6}, "layers.0.*": None}``. A pattern has shell wildcards and
            matches a layer's whole name or its last parts. The first match wins.
        calibration: example inputs that guide the rounding: a tensor or a dict of keyword
            arguments, or an iterable of those or of tuples of arguments. A causal language model
            also takes text, a list of texts, the Path of a text file, or ``"self"``: text that it
            writes itself. If calibration fails, the model is left as it was.
        size_mb: the size of all the model's weights, in millions of bytes. In place of ``bits``,
            each layer's width is chosen to fill it. A language model then calibrates on ``"self"``
            by default.
        calibration_tokens: how much text to use; by default 16,384, or 8,192 for a wide model.
        seed: for the text that the model writes, and the order of examples.
        tokenizer: a transformers one for text, if not that of the model's checkpoint.

    Returns:
        What each layer became, or why it was left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    policy = Policy.of(
        rules,
        calibration,
        size_mb,
        calibration_tokens,
        seed,
        bits=bits,
        group_size=group_size,
        activations=activations,
        symmetric=symmetric,
        levels=levels,
    )
    with split_attention(model, policy):
        return quantize_model(model, policy.using(lambda: codec_of_model(model, tokenizer)))
