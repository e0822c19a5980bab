"""What every mixer is given, and what it offers."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

from opkiln._graph.graph import Value
from opkiln._models.projections import Projection, Projections
from opkiln._models.spec import Block, Rotation, Spec
from opkiln._ops import ops
from opkiln._ops.calls import call

PAGE = 128  # Positions, as in src/ops/attention/attention.h.


@dataclasses.dataclass(frozen=True)
class Room:
    """How much state to make."""

    slots: int  # Sequences.
    positions: Mapping[int | None, int]  # Of all of them together, for each length of window.


@dataclasses.dataclass(frozen=True)
class Step:
    """What the mixers share in one step."""

    tokens: Any
    position: Any  # The runs of src/ops/runs.h.
    pages: Mapping[int | None, Any]  # The table for each length of window. None has no pages.
    layer_inputs: tuple[Any, ...] = ()  # Of a spec's LayerInputs, with a row for each token.
    _angles: dict[Rotation, Any] = dataclasses.field(default_factory=dict)

    def angles(self, rotation: Rotation) -> Any:
        if rotation not in self._angles:
            settings = (rotation.frequencies, rotation.gain)
            found = call(ops._rotary_angles.default, self.tokens, self.position, *settings)
            self._angles[rotation] = found
        return self._angles[rotation]

    def keep(self, rows: Any) -> "Step":
        tokens, runs = call(ops._take_runs.default, self.tokens, self.position, rows)
        kept = tuple(call(ops._take_rows.default, it, rows) for it in self.layer_inputs)
        return Step(tokens, runs, self.pages, kept)


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a mixer is built."""

    block: Block
    spec: Spec
    projections: Projections
    earlier: Mapping[Any, "Mixer"]  # By their specs.


class Mixer(abc.ABC):
    """It holds weights, and runs on tensors or on a recorder's stand-ins."""

    # The last product is apart, since most of a prompt's rows never need the last layer's.
    output: Projection
    # How far a sequence can go back from the furthest position written. None is any way.
    max_rewind: int | None = None
    # An earlier mixer, whose state this one is given to read.
    reads: "Mixer | None" = None

    def state(self, room: Room) -> list[Value]:
        """Unless it is attention's, each piece has a row for each slot, and no first values."""
        return []

    @abc.abstractmethod
    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        """The input of ``output``, for ``x`` of ``[tokens, width]``."""
