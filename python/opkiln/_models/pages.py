"""The state of many sequences: keys and values in pages, and the rest in a slot for each."""

import heapq
from typing import Any

import numpy as np
import torch

from opkiln._models.blocks import Transformer
from opkiln._models.mixers.attention import SelfAttention
from opkiln._models.mixers.base import PAGE, Room

# Beyond its window, a layer keeps this many positions, so that a text's end can be rewritten.
WINDOW_REWIND = 64
_FIRST_PAGES = 8
_NO_PAGE = -1


class _Pages:
    """Those of the layers with one length of window. A page has one number in all of them."""

    def __init__(self, pieces: list[int]) -> None:
        self.pieces = pieces  # Where the layers' tensors are in the state.
        self.table = np.full((0, 0), _NO_PAGE, np.int32)  # [slot, position // PAGE]
        self.holders: list[int] = []
        # The lowest is taken first. So memory that was never needed is never touched, and a lone
        # sequence reads straight on.
        self.free: list[int] = []

    def drop(self, slot: int, index: int) -> None:
        page, self.table[slot, index] = int(self.table[slot, index]), _NO_PAGE
        self.holders[page] -= 1
        if self.holders[page] == 0:
            heapq.heappush(self.free, page)

    def held_by(self, slot: int) -> list[int]:
        return np.flatnonzero(self.table[slot] != _NO_PAGE).tolist()


class PagedState:
    """Its tensors double as more is needed. Forks share a page until one of them writes to it.

    Attributes:
        prepared: what a decoder has made for these very tensors and tables, or None.
    """

    def __init__(self, transformer: Transformer) -> None:
        self._transformer = transformer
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
            torch.empty(it.shape, dtype=it.dtype, device="cpu") for it in transformer.state(room)
        ]
        self.prepared: Any = None

    @property
    def tables(self) -> list[torch.Tensor]:
        return [torch.from_numpy(pages.table) for pages in self._pages.values()]

    @property
    def pages_in_use(self) -> dict[int | None, int]:
        return {window: len(it.holders) - len(it.free) for window, it in self._pages.items()}

    def take_slot(self) -> int:
        if not self._free_slots:
            slots = max(2 * self._slots, 1)
            self._grow(slots)
            for pages in self._pages.values():
                self._resize_table(pages, slots, pages.table.shape[1])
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
                self._resize_table(pages, self._slots, max(2 * end, _FIRST_PAGES))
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
        return table[positions // PAGE] * PAGE + positions % PAGE

    def _replace(self, pages: _Pages, slot: int, index: int, copies: bool) -> None:
        old = pages.table.item(slot, index)
        if copies and old == _NO_PAGE:
            raise ValueError(f"the cache no longer holds position {index * PAGE}")
        if not pages.free:
            added = range(len(pages.holders), max(2 * len(pages.holders), _FIRST_PAGES))
            self._grow(self._slots, pages, added.stop)
            pages.holders += [0] * len(added)
            pages.free += added
        new = pages.free[0]
        for at in pages.pieces if copies else ():
            tensor = self.tensors[at]  # Both keys and values have the head size third.
            by_page = tensor.view(len(tensor), -1, PAGE * tensor.shape[2])
            by_page[:, new] = by_page[:, old]
        heapq.heappop(pages.free)
        if old != _NO_PAGE:
            pages.drop(slot, index)
        pages.holders[new], pages.table[slot, index] = 1, new

    def _resize_table(self, pages: _Pages, slots: int, width: int) -> None:
        table = np.full((slots, width), _NO_PAGE, np.int32)
        table[: len(pages.table), : pages.table.shape[1]] = pages.table[:slots]
        self.prepared, pages.table = None, table

    def _grow(self, slots: int, grown: _Pages | None = None, count: int = 0) -> None:
        positions = {
            window: PAGE * (count if pages is grown else len(pages.holders))
            for window, pages in self._pages.items()
        }
        self.prepared = None
        # One tensor at a time, so that there is never a second copy of the whole.
        for at, wanted in enumerate(self._transformer.state(Room(slots, positions))):
            old = self.tensors[at]
            if wanted.nbytes > old.nbytes:
                with torch.inference_mode(False):  # It outlives the caller's mode.
                    new = old.new_empty(wanted.shape)
                new[tuple(map(slice, old.shape))] = old
                self.tensors[at] = new
