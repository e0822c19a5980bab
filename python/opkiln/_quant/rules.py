"""Decides each layer's scheme from the arguments of ``quantize_``."""

import copy
import dataclasses
import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opkiln._base import checks
from opkiln._quant.calibrate.settings import Calibration, TextEncoder
from opkiln._quant.levels import Levels, check_levels

Rules = Mapping[str, Mapping[str, Any] | None]

# The output layer's error goes straight into the logits, and no later layer averages it out.
_OUTPUT_LAYER_BITS = 6


@dataclasses.dataclass(frozen=True)
class Scheme:
    bits: int = 4
    group_size: int | None = 32
    activations: str = "int8"
    symmetric: bool = True
    levels: Levels | None = None

    def __post_init__(self) -> None:
        checks.check_bits(self.bits)
        checks.check_group_size(self.group_size)
        checks.check_activations(self.activations)
        if not isinstance(self.symmetric, bool):
            raise TypeError(f"symmetric must be True or False, got {self.symmetric!r}")
        object.__setattr__(self, "levels", check_levels(self.levels, self.bits, self.symmetric))

    @property
    def rounding(self) -> tuple[int, int | None, bool, Levels | None]:
        """The arguments of ``quantize_weight``."""
        return self.bits, self.group_size, self.symmetric, self.levels

    def changed(self, **settings: Any) -> "Scheme":
        """Levels go only with 4 symmetric bits, so a setting of either side displaces the other."""
        if settings.get("levels") is not None:
            settings = {"bits": 4, "symmetric": True} | settings
        elif settings.get("bits", 4) != 4 or not settings.get("symmetric", True):
            settings["levels"] = None
        return dataclasses.replace(self, **settings)


class Policy:
    calibration: Calibration | None = None

    def __init__(self, default: Scheme, rules: Rules | None) -> None:
        if rules is not None and not isinstance(rules, Mapping):
            raise TypeError(f"rules must be a dict from patterns to settings, got {rules!r}")
        self._default = default
        self._given = dict(rules or {})
        self._rules = {
            pattern: self._apply(pattern, settings) for pattern, settings in (rules or {}).items()
        }

    @classmethod
    def of(
        cls,
        rules: Rules | None = None,
        calibration: Any = None,
        size_mb: float | None = None,
        calibration_tokens: int | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> "Policy":
        """From the arguments of ``quantize_``."""
        scheme = Scheme(**settings)
        if size_mb is not None:
            if scheme.bits != Scheme.bits or scheme.levels is not None:
                raise ValueError(
                    "size_mb chooses the widths: leave bits and levels to it, or to rules"
                )
            scheme = dataclasses.replace(scheme, bits=8)  # To measure sensitivity on.
        policy = cls(scheme, rules)
        if calibration is not None or size_mb is not None:
            policy.calibration = Calibration(calibration, size_mb, calibration_tokens, seed)
        elif calibration_tokens is not None:
            raise ValueError("calibration_tokens is given, but calibration is not")
        return policy

    def using(
        self, find_tokenizer: Callable[[], TextEncoder | None], device: Any = None
    ) -> "Policy":
        """With what calibration needs from whoever opened the model."""
        policy = copy.copy(self)
        if self.calibration is not None:
            policy.calibration = dataclasses.replace(
                self.calibration, find_tokenizer=find_tokenizer, device=device
            )
        return policy

    def sets_bits(self, names: list[str]) -> bool:
        """Whether a rule gives the width of the layer that goes by ``names``."""
        for pattern, settings in self._given.items():
            if any(matches(name, pattern) for name in names):
                return "bits" in (own := settings or {}) or own.get("levels") is not None
        return False

    def scheme_for(self, names: list[str], is_output_layer: bool) -> Scheme | str:
        """The scheme of the layer that goes by ``names``, or why it is to be left alone."""
        for pattern, scheme in self._rules.items():
            if any(matches(name, pattern) for name in names):
                return scheme or f"the rule {pattern!r} keeps it in float"
        if is_output_layer and self._default.bits < _OUTPUT_LAYER_BITS:
            return self._default.changed(bits=_OUTPUT_LAYER_BITS)
        return self._default

    def check_all_match(self, names: Iterable[str]) -> None:
        """A rule that matches nothing is a typing mistake that would otherwise pass unseen."""
        names = list(names)
        for pattern in self._rules:
            if not any(matches(name, pattern) for name in names):
                raise ValueError(f"rules: {pattern!r} matches no layer of the model")

    def _apply(self, pattern: str, settings: Mapping[str, Any] | None) -> Scheme | None:
        known = [field.name for field in dataclasses.fields(Scheme)]
        if not isinstance(pattern, str):
            raise TypeError(f"rules: a pattern must be a string, got {pattern!r}")
        if settings is None:
            return None
        if not isinstance(settings, Mapping) or not set(settings) <= set(known):
            raise ValueError(
                f"rules[{pattern!r}] must be None or a dict of {known}, got {settings}"
            )
        try:
            return self._default.changed(**settings)
        except (TypeError, ValueError) as error:
            raise type(error)(f"rules[{pattern!r}]: {error}") from None


def policy_for(scheme: Mapping[str, Any], is_quantized: bool) -> Policy | None:
    """A quantized model stays as it is, unless the scheme asks for more of its float layers."""
    policy = Policy.of(**scheme)
    return None if is_quantized and scheme.keys() <= {"activations"} else policy


def matches(name: str, pattern: str) -> bool:
    name = name.removesuffix(".base_layer")  # Where PEFT keeps the layer that it adapts.
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")
