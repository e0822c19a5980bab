"""A LoRA adapter, as PEFT saves it."""

import math
import re
from typing import NamedTuple

import torch

from opkiln._base import checks
from opkiln._checkpoints.contents import Adapter
from opkiln._checkpoints.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from opkiln._checkpoints.settings import CheckpointError, Settings
from opkiln._checkpoints.shards import Shards
from opkiln._checkpoints.snapshot import Snapshot
from opkiln._quant.adapted import Update

# The settings that are applied, and those that the tensors make needless or only training reads.
_KNOWN = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "init_lora_weights", "bias", "lora_bias", "fan_in_fan_out", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "revision"),
    *("auto_mapping", "peft_version", "base_model_name_or_path", "inference_mode", "eva_config"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    "ensure_weight_tying",
)
# The others, such as PiSSA, change the base model too.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal")


def read_adapter(folder: Snapshot) -> Adapter | None:
    config, weights = folder.find(ADAPTER_CONFIG), folder.find(ADAPTER_WEIGHTS)
    if config is None and weights is None:
        return None
    settings = (config or folder.open(ADAPTER_CONFIG)).settings()
    settings.choice("peft_type", ("lora",))
    settings.refuse(*(key for key in settings.values if key.lower() not in _KNOWN))
    if str(start := settings.raw("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise settings.error(f"init_lora_weights is {start!r}, which changes the base model too")
    if weights is None:
        raise settings.error(f"{ADAPTER_WEIGHTS} is missing (a pickled adapter is never opened)")
    return Adapter(settings, Shards([weights], weights.path))


class Change(NamedTuple):
    """What an adapter does to one layer."""

    update: Update
    norms: torch.Tensor | None  # DoRA's: the length of each row of the sum.
    bias: torch.Tensor | None


def take_change(adapter: Adapter, name: str, shape: tuple[int, ...], is_table: bool) -> Change:
    """Takes the tensors for the layer ``name`` out of the adapter's shards."""
    settings, shards = adapter
    rows, columns = shape
    rank = int(_for_layer(settings, "rank_pattern", "r", name))

    def take(part: str, *sizes: int) -> torch.Tensor:
        tensor = shards.take(f"{name}.{part}", checks.FLOATS, sizes).read().float()
        if not checks.all_finite(tensor):
            raise CheckpointError(shards.path, f"{name}.{part} holds NaN or infinity")
        return tensor

    if rank < 1:
        raise settings.error(f"r of {name} must be positive, got {rank}")
    if is_table:
        settings.refuse("use_dora")
        up, down = take("lora_embedding_A", rank, rows).T, take("lora_embedding_B", columns, rank).T
    else:
        up, down = take("lora_B.weight", rows, rank), take("lora_A.weight", rank, columns)
    divisor = rank**0.5 if settings.get("use_rslora", bool, False) else rank
    scale = _for_layer(settings, "alpha_pattern", "lora_alpha", name) / divisor
    return Change(
        Update(up * scale, down),
        take("lora_magnitude_vector", rows) if settings.get("use_dora", bool, False) else None,
        take("lora_B.bias", rows) * scale if f"{name}.lora_B.bias" in shards.tensors else None,
    )


def _for_layer(settings: Settings, patterns: str, default: str, name: str) -> float:
    value = settings.raw(default, 8)
    try:
        for pattern, own in settings.get(patterns, dict, {}).items():
            if re.match(rf"(.*\.)?({pattern})$", name):
                value = own
                break
    except re.error as error:
        raise settings.error(f"{patterns} holds a key that is no pattern: {error}") from None
    if type(value) not in (int, float) or not math.isfinite(value):
        raise settings.error(f"{default} of {name} must be a number, got {value!r:.80}")
    return float(value)
