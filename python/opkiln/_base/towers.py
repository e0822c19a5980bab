"""Models with a vision or audio tower, whose text model alone gives the same logits for text."""

import re
import warnings
from collections.abc import Mapping
from typing import TypeVar

MODEL_TYPES = (
    *("gemma3", "gemma4", "gemma4_unified", "lfm2_vl", "llava", "mistral3"),
    *("qwen3_5", "qwen3_5_moe"),
)
_Item = TypeVar("_Item")
_PEFT_PREFIX = "base_model.model."
# With them goes Qwen 3.5's head for predicting several tokens.
_TOWER = re.compile(
    r"(model\.)?(mtp\.|vision_|visual\.|audio_|embed_(vision|audio)\.|multi_modal_)"
)
# transformers has stored the text model under each of these.
_TEXT = re.compile(r"^(model\.)?language_model\.(model\.)?(?:(lm_head)\b)?")


def is_in_tower(name: str) -> bool:
    return _TOWER.match(name) is not None


def in_text_model(items: Mapping[str, _Item]) -> dict[str, _Item]:
    """Those outside the towers, by the text model's own names for its layers and tensors."""
    plain = {name.removeprefix(_PEFT_PREFIX): it for name, it in items.items()}
    kept = ((name, it) for name, it in plain.items() if not is_in_tower(name))
    return {_TEXT.sub(lambda match: match[3] or "model.", name): it for name, it in kept}


def say_text_only(name: object) -> None:
    warnings.warn(
        f"{name} runs as its text model; its vision or audio tower is left out", stacklevel=2
    )
