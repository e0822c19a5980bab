"""The state of many sequences: keys and values in pages, and the rest in a slot for each."""

import contextlib
import heapq
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch

from opkiln._graph.graph import Value
from opkiln._models.blocks import Transformer
from opkiln._models.decoder import CacheFull
from opkiln._models.mixers.attention import SelfAttention
from opkiln._models.mixers.base import PAGE, Room

# Beyond its window, a layer keeps this many positions, so that a text's end can be rewritten.
WINDOW_REWIND = 64
_FIRST_PAGES = 8
_NO_PAGE = -1
_ALLOCATOR_SLACK = 32 << 20  # It takes memory from the GPU in pieces of up to 20 MB.


def table_width(length: int) -> int:
    """For texts up to this length. A GPU's attention splits its work by it."""
    return max(1 << ((length - 1) // PAGE).bit_length(), _FIRST_PAGES)


class _Pages:
    """Those of the layers with one length of window. A page has one number in all of them."""

    def __init__(self, pieces: list[int]) -> None:
        self.pieces = pieces  # Where the layers' tensors are in the state.
        self.table = np.full((0, 0), _NO_PAGE, np.int32)  # [slot, position // PAGE]
        # Its first columns on the device, by their number, and which of those are up to date.
        self.copies: dict[int, torch.Tensor] = {}
        self.fresh: set[int] = set()
        self.holders: list[int] = []
        # The lowest is taken first. So memory that was never needed is never touched, and a lone
        # sequence reads straight on.
        self.free: list[int] = []

    def drop(self, slot: int, index: int) -> None:
        page, self.table[slot, index] = int(self.table[slot, index]), _NO_PAGE
        self.holders[page] -= 1
        if self.holders[page] == 0:
            heapq.heappush(self.free, page)

    def on_device(self, width: int, device: torch.device) -> torch.Tensor:
        if width not in self.copies:
            with torch.inference_mode(False):  # It outlives the caller's mode.
                self.copies[width] = torch.empty(
                    len(self.table), width, dtype=torch.int32, device=device
                )
        if width not in self.fresh:
            columns = torch.from_numpy(np.ascontiguousarray(self.table[:, :width]))
            self.copies[width].copy_(columns, non_blocking=True)
            self.fresh.add(width)
        return self.copies[width]

    def resize_table(self, slots: int, width: int) -> None:
        table = np.full((slots, width), _NO_PAGE, np.int32)
        table[: len(self.table), : self.table.shape[1]] = self.table[:slots]
        self.table = table

    def held_by(self, slot: int) -> list[int]:
        return np.flatnonzero(self.table[slot] != _NO_PAGE).tolist()


class PagedState:
    """Its tensors double as more is needed. Forks share a page until one of them writes to it.

    On a GPU they grow by less where that is all that fits, and then raise :class:`CacheFull`.

    Attributes:
        prepared: what a decoder has made for these very tensors and tables.
        expected_pages: doubling stops there.
    """

    def __init__(self, transformer: Transformer, headroom: int) -> None:
        """It leaves ``headroom`` bytes of a GPU's memory free, for a step's scratch."""
        self.device = transformer.spec.device
        self.expected_pages: int | None = None
        self._transformer, self._headroom = transformer, headroom
        owners = list(enumerate(transformer.owners))
        paged = {at: it.spec.window for at, it in owners if isinstance(it, SelfAttention)}
        self._pages = {
            window: _Pages([at for at in paged if paged[at] == window])
            for window in transformer.windows
        }
        self._slotted = [at for at, _ in owners if at not in paged]
        self._slots = 0
        self._free_slots: list[int] = []
        room = Room(0, dict.fromkeys(self._pages, 0))
        self.tensors = [
            torch.empty(it.shape, dtype=it.dtype, device=self.device)
            for it in transformer.state(room)
        ]
        self.prepared: dict[Any, Any] = {}

    @property
    def pages_in_use(self) -> dict[int | None, int]:
        return {window: len(it.holders) - len(it.free) for window, it in self._pages.items()}

    def tables(self, width: int) -> list[torch.Tensor]:
        """Brings them up to date. They are the same tensors for as long as ``prepared`` lasts."""
        return [pages.on_device(width, self.device) for pages in self._pages.values()]

    def take_slot(self) -> int:
        if not self._free_slots:
            slots = self._grow(self._slots, max(self._slots, 1), lambda it: self._room(it, {}))
            self._drop_prepared()
            for pages in self._pages.values():
                pages.resize_table(slots, pages.table.shape[1])
            self._free_slots, self._slots = list(range(self._slots, slots)), slots
        return heapq.heappop(self._free_slots)

    def release(self, slot: int) -> None:
        for pages in self._pages.values():
            for index in pages.held_by(slot):
                pages.drop(slot, index)
        heapq.heappush(self._free_slots, slot)

    def fork(self, slot: int, length: int) -> int:
        other = self.take_slot()
        for pages in self._pages.values():
            pages.fresh.clear()
            for index in pages.held_by(slot):
                if index * PAGE < length:
                    pages.holders[pages.table[slot, index]] += 1
                    pages.table[other, index] = pages.table[slot, index]
        for at in self._slotted:
            self.tensors[at][other] = self.tensors[at][slot]
        return other

    def make_room(self, slot: int, start: int, stop: int, keeps_all: bool) -> None:
        """Gives a slot pages of its own for these positions, and frees what has left a window."""
        end = -(-stop // PAGE)
        for window, pages in self._pages.items():
            if end > pages.table.shape[1]:
                pages.resize_table(self._slots, table_width(stop))
            if window is not None and not keeps_all:
                index = (start - WINDOW_REWIND - window) // PAGE - 1
                while index >= 0 and pages.table[slot, index] != _NO_PAGE:
                    pages.drop(slot, index)
                    index -= 1
            for index in range(start // PAGE, end):
                page = pages.table.item(slot, index)
                if page == _NO_PAGE or pages.holders[page] > 1:
                    self._replace(pages, slot, index, copies=index * PAGE < start)

    def places(self, slot: int, window: int | None, length: int) -> torch.Tensor:
        """Where a slot's first positions are. Those that it no longer has are negative."""
        positions = torch.arange(length)
        table = torch.from_numpy(self._pages[window].table[slot])
        return (table[positions // PAGE] * PAGE + positions % PAGE).to(self.device)

    def _replace(self, pages: _Pages, slot: int, index: int, copies: bool) -> None:
        old = pages.table.item(slot, index)
        if copies and old == _NO_PAGE:
            raise ValueError(f"the cache no longer holds position {index * PAGE}")
        if not pages.free:
            self._add_pages(pages)
        new = pages.free[0]
        for at in pages.pieces if copies else ():
            tensor = self.tensors[at]  # Both keys and values have the head size third.
            by_page = tensor.view(len(tensor), -1, PAGE * tensor.shape[2])
            by_page[:, new] = by_page[:, old]
        heapq.heappop(pages.free)
        pages.fresh.clear()
        if old != _NO_PAGE:
            pages.drop(slot, index)
        pages.holders[new], pages.table[slot, index] = 1, new

    def _add_pages(self, pages: _Pages) -> None:
        count = len(pages.holders)
        most = count if self.expected_pages is None else min(count, self.expected_pages - count)
        most = max(most, _FIRST_PAGES)
        total = self._grow(count, most, lambda it: self._room(self._slots, {pages: it}))
        pages.holders += [0] * (total - count)
        pages.free += range(count, total)

    def _room(self, slots: int, counts: dict[_Pages, int]) -> Room:
        pages = self._pages.items()
        return Room(slots, {key: PAGE * counts.get(it, len(it.holders)) for key, it in pages})

    def _grow(self, count: int, most: int, room_for: Callable[[int], Room]) -> int:
        """Adds as many as fit to a count of slots or pages, up to ``most``. Gives the new count."""
        while most > 0:
            with contextlib.suppress(torch.OutOfMemoryError):
                if self._resize(self._transformer.state(room_for(count + most))):
                    return count + most
            most //= 2
        held = sum(it.nbytes for it in self.tensors) / 1e6
        raise CacheFull(f"{self.device} is out of memory for more than {held:.0f} MB of cache")

    def _resize(self, wanted: list[Value]) -> bool:
        grown = [at for at, it in enumerate(wanted) if it.nbytes > self.tensors[at].nbytes]
        if not grown:
            return True
        added = sum(wanted[at].nbytes - self.tensors[at].nbytes for at in grown)
        # A layer at a time, so that there is never a second copy of the whole. Its tensors must
        # agree in size, even if memory runs out halfway.
        layers = [list(it) for _, it in groupby(grown, self._transformer.owners.__getitem__)]
        second_copy = max(sum(self.tensors[at].nbytes for at in it) for it in layers)
        if not self._has_room(added + second_copy):
            return False
        self._drop_prepared()
        for layer in layers:
            self.tensors[layer[0] : layer[-1] + 1] = [
                _enlarged(self.tensors[at], wanted[at].shape) for at in layer
            ]
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # The old tensors are too small to serve again.
        return True

    def _has_room(self, nbytes: int) -> bool:
        if self.device.type != "cuda":
            return True
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        left = min(free, allowed - torch.cuda.memory_reserved(self.device))
        return nbytes + self._headroom + _ALLOCATOR_SLACK <= left

    def _drop_prepared(self) -> None:
        if self.device.type == "cuda":
            # Their memory goes back to the stream that took it, which need not be its last user.
            torch.cuda.current_stream(self.device).synchronize()
        self.prepared = {}
        for pages in self._pages.values():
            pages.fresh, pages.copies = set(), {}


def _enlarged(old: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    with torch.inference_mode(False):  # It outlives the caller's mode.
        new = old.new_empty(shape)
    new[tuple(map(slice, old.shape))] = old
    if old.is_cuda:
        old.record_stream(torch.cuda.current_stream(old.device))
    return new
