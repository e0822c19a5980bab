"""Keeps the process's memory near what is in use."""

import ctypes

import torch


def release_freed_memory() -> None:
    """glibc keeps what each thread frees for that thread, which can double the memory in use."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


def backward(loss: torch.Tensor, inputs: list[torch.Tensor]) -> None:
    """Kept activations leave holes in the heap, of which the next pass would reuse few."""
    release_freed_memory()
    loss.backward(inputs=inputs)
    release_freed_memory()
