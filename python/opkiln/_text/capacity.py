"""How many sequences and tokens a language model keeps at once, unless it is told."""

import contextlib
import os
from pathlib import Path

import torch

from opkiln._models.decoder import Decoder
from opkiln._models.mixers.base import PAGE

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usual_sequences(decoder: Decoder) -> int:
    """Without pages, sequences only take turns, and each more of them costs a cache."""
    return 64 if decoder.has_pages else 4


def usual_cache_tokens(decoder: Decoder) -> int:
    """What a quarter of the memory holds, and at least one whole context."""
    one, two = (decoder.empty_state(pages * PAGE) for pages in (1, 2))
    page_bytes = sum(it.nbytes for it in two) - sum(it.nbytes for it in one)
    if page_bytes == 0:
        return decoder.context * usual_sequences(decoder)
    return max(_memory_of(one[0].device) // 4 // page_bytes * PAGE, decoder.context)


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
