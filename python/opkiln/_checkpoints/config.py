"""Makes transformers' config, generation config and empty model from a checkpoint's settings."""

import contextlib
import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from opkiln._checkpoints.names import CONFIG, GENERATION_CONFIG
from opkiln._checkpoints.settings import Settings, fold_case

# These describe the files, and have been applied by the time that the model is built.
_STORAGE_KEYS = (
    "quantization_config",
    "compression_config",
    "quantization",
    "transformers_weights",
)
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# Models read these, though a config's class need not declare them.
_UNDECLARED_KEYS = (
    *(*_ROPE_KEYS, "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"),
    *("torch_dtype", "head_dim", "is_causal", "layer_types", "sliding_window"),
)
_NAME_KEYS = (
    *("model_type", "dtype", "torch_dtype", "hidden_act", "hidden_activation"),
    *("activation_function", "rope_type", "type"),
)
_TOKEN_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
)
_COUNT_KEYS = ("top_k", "no_repeat_ngram_size", "num_beams", "min_length", "min_new_tokens")
_NUMBER_KEYS = ("temperature", "top_p", "min_p", "typical_p", "repetition_penalty")


@contextlib.contextmanager
def errors_naming(settings: Settings) -> Iterator[None]:
    """Turns any error of transformers' into one that names the file of ``settings``."""
    try:
        yield
    except Exception as error:  # A bad value can raise anything from a model's constructor.
        cause = f"{error} is unknown or missing" if isinstance(error, KeyError) else error
        raise settings.error(f"transformers refuses it: {cause}") from error


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides its progress bar, which would count placeholders, and warnings that we raise."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    previous = logging.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous)


def _load_with(kind: Any, name: str, values: Mapping[str, Any], **options: Any) -> Any:
    """Calls ``from_pretrained``, which has rules that ``from_dict`` lacks, and needs a file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(values))
        return kind.from_pretrained(folder, **options)


def _model_type(settings: Settings) -> str | None:
    """As transformers spells it, if it knows it. A few have capitals."""
    known = fold_case({name: name for name in transformers.CONFIG_MAPPING})
    return known.get(settings.get("model_type", str, ""))


def _config_class(settings: Settings, default: Any = None) -> Any:
    name = _model_type(settings)
    return default if name is None else transformers.CONFIG_MAPPING[name]


def _respelled(settings: Settings, kind: Any) -> dict[str, Any]:
    """The values as transformers spells them. It would pass over a key in another letter case."""
    values = fold_case(settings.values, (*dir(kind), *_UNDECLARED_KEYS))
    values = {key: it for key, it in values.items() if key.lower() not in _STORAGE_KEYS}
    for key, value in values.items():
        if isinstance(value, str) and key in _NAME_KEYS:
            values[key] = value.strip().lower()
        elif isinstance(value, dict) and key in _ROPE_KEYS:
            values[key] = _respelled_rope(Settings(value, settings.path))
        elif isinstance(value, dict) and key in kind.sub_configs:
            part = Settings(value, settings.path)
            own = _config_class(part, kind.sub_configs[key])
            values[key] = _respelled(part, own) if hasattr(own, "sub_configs") else value
    if name := _model_type(settings):
        values["model_type"] = name
    return values


def _respelled_rope(rope: Settings) -> dict[str, Any]:
    if "factor" in rope and "type" not in rope and "rope_type" not in rope:
        raise rope.error("RoPE's scaling has a factor, but no rope_type")
    values = fold_case(rope.values)
    for key, value in values.items():
        if isinstance(value, dict):  # That of one type of layer.
            values[key] = _respelled_rope(Settings(value, rope.path))
        elif isinstance(value, str) and key in _NAME_KEYS:
            values[key] = rope.get(key, str)
    return values


def make_config(settings: Settings) -> Any:
    """The config that ``AutoConfig`` makes, without its quantization settings."""
    model_type = settings.get("model_type", str)
    if (kind := _config_class(settings)) is None:
        raise settings.error(
            f"model_type is {model_type!r}, which transformers {transformers.__version__} lacks "
            "(a checkpoint's own code is never run)"
        )
    # The first stands for another config file. The second is MLX's, and changes the rotation.
    settings.refuse("configuration_files", "rope_traditional")
    values = _respelled(settings, kind)
    with errors_naming(settings):
        return _load_with(transformers.AutoConfig, CONFIG, values, trust_remote_code=False)


def make_generation_config(settings: Settings | None, config: Settings) -> Any:
    """As in transformers, a checkpoint with no generation ``settings`` has them in its config."""
    source, kind = settings or config, transformers.GenerationConfig
    values = fold_case(source.values, vars(kind()))
    for key, value in values.items():
        if value is not None and (wanted := _wanted_instead(key, value)):
            raise source.error(f"{key} must be {wanted}, got {value!r:.80}")
    with errors_naming(source), quiet_transformers():
        if settings is None:
            return kind.from_model_config(values)
        return _load_with(kind, GENERATION_CONFIG, values)


def _wanted_instead(key: str, value: Any) -> str | None:
    """transformers takes any value, and fails or ignores it only when it generates."""
    if key in _TOKEN_KEYS:
        ids = value if isinstance(value, list) else [value]
        return None if all(type(it) is int for it in ids) else "a token id or a list of them"
    if key in _COUNT_KEYS and type(value) is not int:
        return "an integer"
    if key in _NUMBER_KEYS and not (type(value) in (int, float) and 0 <= value < math.inf):
        return "a number that is not negative"
    return "true or false" if key == "do_sample" and not isinstance(value, bool) else None


def make_empty_model(settings: Settings) -> Any:
    """The model that the config names, on the meta device. By default, a causal language model."""
    config = make_config(settings)
    name = str((config.architectures or [""])[0])
    named = getattr(transformers, name, None)
    with errors_naming(settings), quiet_transformers(), torch.device("meta"):
        if getattr(named, "config_class", None) is type(config):
            return named(config)  # type: ignore[misc]
        # AutoConfig may have chosen another family, so only the name's task still holds.
        task = re.search(r"For[A-Z]\w+$", name)
        auto = getattr(transformers, f"AutoModel{task[0]}", None) if task else None
        auto = auto or transformers.AutoModelForCausalLM
        return auto.from_config(config, trust_remote_code=False)
