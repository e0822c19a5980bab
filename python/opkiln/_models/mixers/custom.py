"""A user's own function of declared ops."""

from typing import Any

from opkiln._models.mixers.base import Mixer, Site, Step
from opkiln._models.spec import Custom, NotFusable


class CustomMixer(Mixer):
    def __init__(self, own: Custom, site: Site) -> None:
        self._function = own.function
        self._inputs = site.projections.concatenate_linears(*own.inputs)
        self.output = site.projections.linear(own.output)

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        projected = self._inputs(x)
        try:
            return self._function(projected)
        except (AttributeError, TypeError) as error:  # What a stand-in for a tensor raises.
            raise NotFusable(f"its family calls more than declared ops ({error})") from error
