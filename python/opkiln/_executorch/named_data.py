"""A graph as the CUDA delegate takes it: its weights are named data, which it loads by itself."""

import hashlib
from typing import Any

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore

from opkiln._executorch.saving import CONSTANT_ALIGNMENT
from opkiln._graph.graph import Graph


def bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def with_named_data(graph: Graph) -> tuple[bytes, Any]:
    """The blob and its data. A key is a hash, so a program's graphs share equal weights."""
    store, keys = NamedDataStore(), []
    for constant in graph.constants:
        keys.append("opkiln_" + hashlib.sha256(data := bytes_of(constant)).hexdigest())
        if data and keys[-1] not in store.pte_data:
            store.add_named_data(keys[-1], data, CONSTANT_ALIGNMENT)
    return graph.stored_with_bindings(keys), store.get_named_data_store_output()
