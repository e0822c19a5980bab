"""Makes a checkpoint with a vision or audio tower into one of its text model."""

import copy

from opkiln._base.towers import MODEL_TYPES, in_text_model
from opkiln._checkpoints.contents import Adapter, Contents
from opkiln._checkpoints.settings import Settings


def has_tower(config: Settings) -> bool:
    return str(config.raw("model_type")).strip().lower() in MODEL_TYPES


def text_config(config: Settings) -> Settings:
    """transformers fills in the defaults, since the file may hold only what differs from them."""
    from opkiln._checkpoints.config import make_config  # Importing transformers takes seconds.

    whole = make_config(config)
    values = whole.text_config.to_dict() | {"architectures": None}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        values[key] = config.raw(key, values.get(key))
    if getattr(whole, "tie_word_embeddings", False):
        values["tie_word_embeddings"] = True
    # Calibration's mark, for one, is only on the outer config.
    own = {key: it for key, it in config.values.items() if key.startswith("opkiln")}
    return Settings(values | own, config.path)


def keep_text_model(contents: Contents) -> None:
    contents.config = text_config(contents.config)
    contents.layers, contents.dense = in_text_model(contents.layers), in_text_model(contents.dense)
    contents.adapters = [text_adapter(adapter) for adapter in contents.adapters]


def text_adapter(adapter: Adapter) -> Adapter:
    shards = copy.copy(adapter.shards)
    shards.tensors = in_text_model(shards.tensors)
    values = dict(adapter.settings.values)
    for key in ("rank_pattern", "alpha_pattern"):  # Their keys may be whole names.
        values[key] = in_text_model(adapter.settings.get(key, dict, {}))
    return Adapter(Settings(values, adapter.settings.path), shards)
