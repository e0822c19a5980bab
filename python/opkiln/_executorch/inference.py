"""Puts a module in the state that a program is made from, and back."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def for_inference(module: torch.nn.Module) -> Iterator[None]:
    """In eval mode, with contiguous weights and no gradients."""
    with _eval_mode(module), _contiguous_weights(module), torch.no_grad():
        yield


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike ``contiguous()``, it also gives plain strides to dimensions of size 1."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        if any(modes.values()):
            _train(module, False)
        yield
    finally:
        # Parents come first, and their train() sets every child.
        for part, mode in modes.items():
            if part.training != mode:
                _train(part, mode)


def _train(module: torch.nn.Module, mode: bool) -> None:
    """Through ``train()``, which a module may override to merge or unmerge weights."""
    # A module that torch.export made refuses: its mode is part of its graph.
    with contextlib.suppress(NotImplementedError):
        module.train(mode)


@contextlib.contextmanager
def _contiguous_weights(module: torch.nn.Module) -> Iterator[None]:
    """A weight's memory format spreads to the results, which ExecuTorch's kernels may misread."""
    held = (it for part in module.modules() for it in vars(part).values())
    tensors = {*module.parameters(), *module.buffers(), *filter(torch.is_tensor, held)}
    originals = {it: it.data for it in tensors if _is_reordered(it)}
    try:
        for tensor in originals:
            tensor.data = contiguous_copy(tensor)
        yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data


def _is_reordered(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.stride() != torch.empty(tensor.shape, device="meta").stride()
