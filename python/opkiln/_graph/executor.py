"""Runs a graph on PyTorch's threads or stream, in one call from Python."""

import ctypes
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from opkiln._graph.folding import fold_products
from opkiln._graph.graph import DTYPES, Graph, check
from opkiln._ops import native

Run = Callable[[], list[torch.Tensor]]

# As opkiln::Device and TensorRow have them.
_DEVICES = ("cpu", "cuda")
_RANK, _ROW_WORDS = 4, 17


class Executor:
    """It serves one run at a time, and a run's results last until the next."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph = fold_products(graph) if device.type == "cuda" else graph
        self._device = device
        self._library = native.torch_adapter()
        self._handle = ctypes.c_void_p()
        constants = self._describe(graph.constants)
        check(
            self._library.opkiln_graph_load(
                *(graph.stored, len(graph.stored), constants.ctypes.data, len(constants)),
                ctypes.byref(self._handle),
            )
        )
        weakref.finalize(self, self._library.opkiln_graph_free, self._handle).atexit = False
        plan = graph.memory_plan
        self._arena = torch.empty(plan.nbytes, dtype=torch.uint8, device=device)
        self._outputs = [
            self._arena.narrow(0, plan.offsets[value], value.nbytes).view(value.dtype)
            for value in graph.outputs
        ]

    def prepare(self, *tensors: torch.Tensor) -> Run:
        """A run on these inputs and state. It can be repeated after their values change."""
        if len(tensors) != (wanted := len(self.graph.inputs) + len(self.graph.state)):
            raise TypeError(f"the graph takes {wanted} tensors, got {len(tensors)}")
        table = self._describe(tensors)
        shapes = np.zeros((len(self._outputs), _ROW_WORDS), np.int64)
        arguments = (table.ctypes.data, len(table), self._arena.data_ptr(), shapes.ctypes.data)
        seen, views = b"", list[torch.Tensor]()

        def run(_alive: object = (tensors, table)) -> list[torch.Tensor]:
            nonlocal seen, views
            check(self._library.opkiln_graph_run(self._handle, *arguments))
            if shapes.tobytes() != seen:
                seen, views = shapes.tobytes(), list(map(_shaped, self._outputs, shapes.tolist()))
            return views

        return run

    def _describe(self, tensors: Sequence[torch.Tensor]) -> NDArray[np.int64]:
        table = np.zeros((len(tensors), _ROW_WORDS), np.int64)
        device = (_DEVICES.index(self._device.type), self._device.index or 0)
        for row, tensor in zip(table, tensors, strict=True):
            if tensor.device != self._device or not tensor.is_contiguous():
                raise ValueError(f"a graph's tensors must be contiguous and on {self._device}")
            words = (tensor.data_ptr(), DTYPES.index(tensor.dtype), *device, tensor.dim())
            row[: len(words) + tensor.dim()] = (*words, *tensor.shape)
        return table


def _shaped(flat: torch.Tensor, row: list[int]) -> torch.Tensor:
    shape = torch.Size(row[_RANK + 1 :][: row[_RANK]])
    return flat[: shape.numel()].view(shape)
