"""Writes a language model as a .pte that generates text by itself."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import check_writable
from opkiln._checkpoints.destination import check_spares_sources
from opkiln._executorch.export import quiet_dependencies, write_program
from opkiln._executorch.signature import DIMENSIONS_METHOD, NAMES_METHOD
from opkiln._models.fused import MAX_TOKENS, FusedDecoder
from opkiln._ops import native
from opkiln._text import methods
from opkiln._text.model import TextModel


def export_text_model(model: TextModel, path: Path, context: int, device: str = "cpu") -> None:
    native.executorch_adapter()
    check_writable(path)
    check_spares_sources(path, model.sources)
    decoder: Any = model.decoder
    is_fused = isinstance(decoder, FusedDecoder)
    if is_fused and device == "metal" and decoder.transformer.spec.cache_dtype == torch.int8:
        raise ValueError("device: Metal has no kernel for an int8 cache")
    if device == "cuda" and model.for_cuda is not None:
        decoder = model.for_cuda()
    max_tokens = min(MAX_TOKENS["cuda" if is_fused and device == "cuda" else "cpu"], context)
    constants = _constants(model, context, max_tokens)
    if decoder.rope_switch is not None and context > decoder.rope_switch:
        warnings.warn(
            f"the program uses LongRoPE's long factors at every length, as its context is over "
            f"{decoder.rope_switch}; up to that, it would get the short ones",
            stacklevel=3,
        )
    if is_fused:
        _write_fused(decoder, path, context, max_tokens, constants, device)
        return
    if not hasattr(decoder, "as_module"):
        raise ValueError(f"{model.name} is already exported")
    if decoder.model.device.type != "cpu":
        raise ValueError(f"to export {model.name}, which is not fused, open it on the CPU")
    module = decoder.as_module(context)
    write_program(
        module,
        (torch.zeros(1, min(3, max_tokens), dtype=torch.int64), torch.zeros(1, dtype=torch.int64)),
        path,
        ({1: torch.export.Dim("tokens", min=1, max=max_tokens)}, None),
        None,
        constants,
        {name for name, _ in module.cache.named_buffers("cache")},
        device,
    )


def _write_fused(
    decoder: FusedDecoder,
    path: Path,
    context: int,
    max_tokens: int,
    constants: dict[str, Any],
    device: str,
) -> None:
    with quiet_dependencies():
        from opkiln._executorch.graph_writer import planned_bytes, write_graph

    graph, transformer = decoder.record_program(context, max_tokens), decoder.transformer
    own: dict[str, Any] = {NAMES_METHOD: "tokens,position", DIMENSIONS_METHOD: "fd,f"}
    if (max_rewind := decoder.program_rewind(context, max_tokens)) is not None:
        # Recurrent states and rings go first, so that one copy is a snapshot of them all.
        whole = transformer.state(transformer.room(context))
        fleeting = [
            piece
            for piece, full, owner in zip(graph.state, whole, transformer.owners, strict=True)
            if owner.max_rewind is not None or piece.shape != full.shape
        ]
        graph = dataclasses.replace(graph, state=list(dict.fromkeys(fleeting + graph.state)))
        own[methods.MAX_REWIND] = max_rewind
        own[methods.FLEETING_BYTES] = sum(map(planned_bytes, fleeting))
    write_graph(graph, path, own | constants, device)


def _constants(model: TextModel, context: int, max_tokens: int) -> dict[str, Any]:
    optional = {
        methods.STOP_TOKENS: model.stop_tokens,
        methods.STOP_STRINGS: model.stop_strings,
        methods.WHY_NOT_FUSED: model.decoder.why_not_fused,
        "get_eos_ids": model.stop_tokens,
    }
    return {
        methods.VERSION: methods.CURRENT_VERSION,
        methods.CONTEXT: context,
        methods.MAX_TOKENS: max_tokens,
        # ExecuTorch's own text runner, which Android and iOS apps use, reads these and get_eos_ids.
        "get_max_seq_len": max_tokens,
        "get_max_context_len": context,
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
        **{name: value for name, value in optional.items() if value},
        **model.penalties.constants(),
        **(model.codec.constants() if model.codec else {}),
    }
