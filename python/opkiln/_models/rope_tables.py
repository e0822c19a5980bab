"""Holds still the RoPE types whose frequencies follow the length of the text.

transformers takes that length from each call's positions, which is wrong for a prompt in pieces and
can't be exported. So the model's own module is asked once, for every position up to a length.
"""

from typing import Any

import torch
from torch import nn


class RopeTable(nn.Module):
    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary
        self.length = 0
        self._tables: dict[Any, tuple[int, Any]] = {}  # By the kind of layer.

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        kind = (*args, *kwargs.values())
        if kind not in self._tables or self._tables[kind][0] != self.length:
            positions = torch.arange(self.length, device=x.device)[None]
            self._tables[kind] = self.length, self.rotary(x, positions, *args, **kwargs)
        tables = self._tables[kind][1]
        if isinstance(tables, torch.Tensor):
            return tables[0][position_ids]
        return tuple(table[0][position_ids] for table in tables)


def install_rope_tables(model: nn.Module) -> tuple[list[RopeTable], int | None]:
    """Also gives the longest text for which LongRoPE has its short factors, if the model has it."""
    tables, switches = [], set()
    for name, module in list(model.named_modules()):
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            parameters = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
            own = parameters[layer_type] if layer_type else parameters
            # Phi-MoE switches its gain in the same way, under any type but the default.
            if kind == "longrope" or (kind not in (None, "default") and "long_mscale" in own):
                switches.add(own["original_max_position_embeddings"])
            elif kind != "dynamic":
                continue
            if not isinstance(model.get_submodule(name), RopeTable):
                tables.append(RopeTable(module))
                model.set_submodule(name, tables[-1])
    if len(switches) > 1:
        raise ValueError("can't generate with LongRoPE whose layers switch at different lengths")
    return tables, next(iter(switches), None)
