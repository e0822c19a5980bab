"""Opens any checkpoint as a transformers model."""

from typing import Any

import torch

from opkiln._base import checks
from opkiln._base.files import PathLike
from opkiln._checkpoints.contents import Contents, Packed
from opkiln._checkpoints.source import locate, read_contents
from opkiln._quant.model import Report
from opkiln._quant.rules import Policy


def load_model(
    path_or_hub_id: PathLike, *, dtype: torch.dtype | None = None, activations: str | None = None
) -> Any:
    """A transformers model whose quantized layers run on opkiln's ops, unchanged in value.

    It reads what :func:`save_model` writes, GPTQ, AWQ, compressed-tensors, MLX, AQLM, torchao's
    intx weights, GGUF and float models. It opens no pickle and runs no code of the checkpoint's.

    Args:
        path_or_hub_id: a folder, a .gguf file, ``"owner/name"`` or ``"owner/name/file.gguf"``.
        dtype: that of the activations and of all that is not quantized. By default float32, unless
            that would double the size of matrices that are stored in 16 bits.
        activations: as for :func:`linear`, in place of what the checkpoint's own runtime does.
    """
    if dtype is not None and dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be one of {checks.FLOATS}, got {dtype!r}")
    return build_model(open_contents(path_or_hub_id, activations), dtype)[0]


def open_contents(path_or_hub_id: PathLike, activations: str | None = None) -> Contents:
    if activations is not None:
        checks.check_activations(activations)
    path = locate(path_or_hub_id)
    contents = read_contents(path)
    contents.source = path.absolute()
    if activations is not None:
        contents.layers = {
            name: layer._replace(activations=activations) if isinstance(layer, Packed) else layer
            for name, layer in contents.layers.items()
        }
    return contents


def build_model(
    contents: Contents, dtype: torch.dtype | None, policy: Policy | None = None
) -> tuple[Any, Report | None]:
    from opkiln._checkpoints.build import Builder

    model, report = Builder(contents, dtype, policy).build()
    model.name_or_path = model.config.name_or_path = str(contents.source)
    return model, report
