"""Replays runs as CUDA graphs, since launching a step's kernels takes longer than running them."""

import gc
import weakref

import torch

from opkiln._graph.executor import Run


class CudaGraphs:
    """Its graphs share their scratch memory, so no two may run at once."""

    def __init__(self, device: torch.device) -> None:
        # PyTorch's own stream for captures belongs to whichever GPU captured first.
        self._stream = torch.cuda.Stream(device)
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    def replaying(self, run: Run) -> Run:
        """The first call is ``run`` itself, which loads its kernels. Later ones are one launch."""
        has_run = False
        graph: torch.cuda.CUDAGraph | None = None
        results: list[torch.Tensor] = []

        def replay() -> list[torch.Tensor]:
            nonlocal has_run, graph, results
            if not has_run:
                results, has_run = run(), True
                return results
            if graph is None:
                try:
                    graph, results = self._capture(run)
                except RuntimeError:
                    # Within a capture, the allocator can't free its cache to make room.
                    torch.cuda.empty_cache()
                    graph, results = self._capture(run)
            graph.replay()
            return results

        return replay

    def _capture(self, run: Run) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]:
        """Unlike ``torch.cuda.graph``, it neither waits for the GPU nor frees cached memory."""
        collects = gc.isenabled()
        gc.disable()  # Freeing another graph would spoil the capture.
        try:
            with torch.cuda.stream(self._stream), torch.inference_mode(False):
                graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
                pool = None if sibling is None else sibling.pool()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    results = run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._graphs.add(graph)
        return graph, results
