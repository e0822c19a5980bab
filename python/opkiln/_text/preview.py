"""What a checkpoint's config alone shows, so that a user hears of it before the long read."""

from typing import Any

import torch
from torch import nn

from opkiln._base.files import PathLike
from opkiln._checkpoints.source import locate, read_config
from opkiln._checkpoints.text_only import has_tower, text_config
from opkiln._models import families
from opkiln._models.build import check_causal, not_fused_sentence
from opkiln._models.spec import NotFusable

# A config past these is left to the loader, which checks it against the tensors.
_MOST_LAYERS = 256
_MOST_SMALL_VALUES = 2**24


def preview(source: PathLike, exports: bool = False) -> str | None:
    """Raises if the model can't generate, or export. Says why not, if it won't be fused."""
    if (model := _empty_model(source)) is None:
        return None
    check_causal(model)
    small = _small_tensors(model)
    if sum(tensor.numel() for *_, tensor in small) > _MOST_SMALL_VALUES:
        return None
    for module, name, tensor in small:  # A family reads these as it makes a spec.
        ones = torch.ones_like(tensor, device="cpu")
        setattr(module, name, nn.Parameter(ones) if isinstance(tensor, nn.Parameter) else ones)
    try:
        families.reader_of(type(model))(model)
    except NotFusable as reason:
        if exports:
            from opkiln._models.stateful import check_exportable

            check_exportable(model)
        return not_fused_sentence(model, reason)
    except (RuntimeError, NotImplementedError):  # This family needs its matrices' values.
        pass
    return None


def _empty_model(source: PathLike) -> Any:
    """None for a GGUF, whose reader checks its architecture first."""
    if (
        str(source).lower().endswith(".gguf")
        or not (path := locate(source, weights=False)).is_dir()
    ):
        return None
    from opkiln._checkpoints.config import make_empty_model  # It imports transformers.
    from opkiln._checkpoints.skeleton import depths_in

    config = read_config(path)
    if any(depth > _MOST_LAYERS for *_, depth in depths_in(config)):
        return None
    return make_empty_model(text_config(config) if has_tower(config) else config)


def _small_tensors(model: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    return [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False))
        if tensor.dim() < 2
    ]
