"""Opens any checkpoint as a transformers model."""

from collections.abc import Mapping
from typing import Any

import torch

from opkiln._base import checks
from opkiln._base.files import PathLike
from opkiln._base.towers import say_text_only
from opkiln._checkpoints.contents import Contents, Packed
from opkiln._checkpoints.source import locate, open_adapter, read_contents
from opkiln._checkpoints.text_only import has_tower, keep_text_model
from opkiln._quant.model import Report
from opkiln._quant.rules import Policy, policy_for


def load_model(
    path_or_hub_id: PathLike,
    *,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    adapter: PathLike | None = None,
) -> Any:
    """A transformers model whose quantized layers run on opkiln's ops, unchanged in value.

    It reads what :func:`save_model` writes, GPTQ, AWQ, compressed-tensors, MLX, AQLM, torchao's
    intx weights, GGUF and float models. It opens no pickle and runs no code of the checkpoint's.

    Args:
        path_or_hub_id: a folder, a .gguf file, ``"owner/name"`` or ``"owner/name/file.gguf"``.
        dtype: that of the activations and of all that is not quantized. By default float32, unless
            that would double the size of matrices that are stored in 16 bits.
        activations: as for :func:`linear`, in place of what the checkpoint's own runtime does.
        adapter: the folder or hub id of a LoRA adapter to merge, as one beside the weights is. A
            quantized layer that it changes gets 8 bits.
    """
    if dtype is not None and dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be one of {checks.FLOATS}, got {dtype!r}")
    return build_model(open_contents(path_or_hub_id, activations, adapter), dtype)[0]


def open_contents(
    path_or_hub_id: PathLike,
    activations: str | None = None,
    adapter: PathLike | None = None,
    text_only: bool = False,
) -> Contents:
    """With ``text_only``, a vision or audio tower is left out, and is never read."""
    if activations is not None:
        checks.check_activations(activations)
    path = locate(path_or_hub_id)
    given = [] if adapter is None else [open_adapter(adapter)]
    contents = read_contents(path, activations is not None, text_only)
    # The one beside the weights may be named too, and counts once.
    own = [it for it in contents.adapters if not any(map(it.is_same, given))]
    contents.adapters = own + given
    contents.source = path.absolute()
    if text_only and has_tower(contents.config):
        say_text_only(path_or_hub_id)
        keep_text_model(contents)
    if activations is not None:
        contents.layers = {
            name: layer._replace(activations=activations) if isinstance(layer, Packed) else layer
            for name, layer in contents.layers.items()
        }
    return contents


def open_to_quantize(
    path_or_hub_id: PathLike,
    scheme: Mapping[str, Any],
    adapter: PathLike | None = None,
    text_only: bool = False,
) -> tuple[Contents, Policy | None]:
    """The arguments of :func:`build_model` for a ``scheme``, the arguments of ``quantize_``."""
    Policy.of(**scheme)  # A bad one shows before the long work.
    contents = open_contents(path_or_hub_id, scheme.get("activations"), adapter, text_only)
    return contents, policy_for(scheme, is_quantized=bool(contents.layers))


def build_model(
    contents: Contents, dtype: torch.dtype | None, policy: Policy | None = None, merges: bool = True
) -> tuple[Any, Report | None]:
    """With a ``policy``, layers that are stored in float are quantized as they are read.

    Unless it ``merges``, an adapter stays apart, which is exact but can't be saved.
    """
    from opkiln._checkpoints.build import build  # Importing transformers takes seconds.

    return build(contents, dtype, policy, merges)
