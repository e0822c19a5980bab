"""Makes a decoder of a transformers model, and a .pte of a decoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opkiln._base.checks import check_integer
from opkiln._base.files import PathLike, check_writable
from opkiln._base.limits import MAX_CONTEXT
from opkiln._executorch.export import quiet_dependencies, write_program
from opkiln._executorch.signature import DIMENSIONS_METHOD, NAMES_METHOD
from opkiln._models.decoder import Decoder
from opkiln._models.llama import fuse
from opkiln._ops import native
from opkiln._text import methods

_CACHES = (".key_cache", ".value_cache")


def context_limit(model: Any) -> int:
    """The most positions that the model was made for."""
    config = model.config.get_text_config(decoder=True)
    return min(getattr(config, "max_position_embeddings", None) or MAX_CONTEXT, MAX_CONTEXT)


def build_decoder(model: Any, context: int) -> Decoder:
    """A decoder for ``context`` tokens. It may take the model's weights: drop the model."""
    check_integer("context", context, 2, context_limit(model))
    if (fused := fuse(model, context)) is not None:
        return fused
    from opkiln._models.generic import GenericDecoder  # Importing transformers takes seconds.

    return GenericDecoder(model, context)


def export_decoder(
    decoder: Decoder, path: PathLike, constants: Mapping[str, Any] | None = None
) -> None:
    """Without ``constants``, which come from ``text_constants``, the program takes only ids."""
    constants = {
        methods.VERSION: methods.CURRENT_VERSION,
        methods.CONTEXT: decoder.context,
        methods.MAX_TOKENS: decoder.max_tokens,
    } | dict(constants or {})
    if decoder.trace is not None:
        native.executorch_adapter()
        check_writable(Path(path))
        with quiet_dependencies():
            from opkiln._models.trace_program import write_trace

        signature = {NAMES_METHOD: "tokens,position", DIMENSIONS_METHOD: "d,f"}
        write_trace(decoder.trace, Path(path), signature | constants)
        return
    tokens = torch.zeros(min(3, decoder.max_tokens), dtype=torch.int64)
    write_program(
        decoder,
        (tokens, torch.zeros(1, dtype=torch.int64)),
        Path(path),
        ({0: torch.export.Dim("tokens", min=1, max=decoder.max_tokens)}, None),
        [] if decoder.is_fused else None,
        constants,
        {name for name, _ in decoder.named_buffers() if name.endswith(_CACHES)},
    )
