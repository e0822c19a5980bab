"""How a program's one sequence goes back, when its state can't be rewound or not far enough."""

from typing import NamedTuple

from opkiln._executorch.program import Program

# The earliest, which may end a system prompt, and those from around the last prompt's end.
_MOST_SNAPSHOTS = 3


class _Snapshot(NamedTuple):
    length: int  # How many of its tokens the text still begins with.
    furthest: int
    number: int = -1  # Of the program's copy. The present state has none.


class Snapshots:
    """Copies of the first ``nbytes`` of a state that can itself go back ``max_rewind`` tokens."""

    def __init__(self, program: Program, nbytes: int, max_rewind: int) -> None:
        self._program, self._nbytes, self._max_rewind = program, nbytes, max_rewind
        self._length = self._furthest = 0
        self._kept: list[_Snapshot] = []

    def resumes_at(self, wanted: int) -> int:
        """The latest position, up to ``wanted``, at which a step can begin."""
        return max(self._reach(it, wanted) for it in (self._present(), *self._kept))

    def begin_step(self, position: int, tokens: int) -> None:
        if position == 0:
            self._furthest = 0
        elif self._reach(self._present(), position) != position:
            source = next((it for it in self._kept if self._reach(it, position) == position), None)
            if source is None:
                raise ValueError(f"the program's state can't go on from position {position}")
            self._length = 0  # In case the copy is interrupted.
            self._program._restore_state(source.number)
            self._furthest = source.furthest
        cut = (it._replace(length=self._reach(it, position)) for it in self._kept)
        self._kept = [it for it in cut if it.length > 0]
        self._length, self._furthest = position, max(self._furthest, position + tokens)

    def end_step(self, tokens: int) -> None:
        self._length += tokens

    def take(self) -> None:
        if len(self._kept) == _MOST_SNAPSHOTS:
            del self._kept[1]
        number = min(set(range(_MOST_SNAPSHOTS)) - {it.number for it in self._kept})
        self._program._save_state(number, self._nbytes)
        self._kept.append(self._present()._replace(number=number))

    def _present(self) -> _Snapshot:
        return _Snapshot(self._length, self._furthest)

    def _reach(self, snapshot: _Snapshot, wanted: int) -> int:
        position = min(snapshot.length, wanted)
        return position if snapshot.furthest - position <= self._max_rewind else 0
