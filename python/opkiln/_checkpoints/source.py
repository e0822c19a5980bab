"""Finds a checkpoint, tells its format and reads it."""

from pathlib import Path

import torch

from opkiln._base.files import PathLike
from opkiln._base.towers import is_in_tower
from opkiln._checkpoints import names
from opkiln._checkpoints.contents import Adapter, Contents
from opkiln._checkpoints.formats import (
    aqlm,
    awq,
    bitsandbytes,
    compressed_tensors,
    gptq,
    mlx,
    modelopt,
    mxfp4,
    native,
    torchao,
)
from opkiln._checkpoints.formats.peft_lora import read_adapter
from opkiln._checkpoints.settings import CheckpointError, Settings, find_file
from opkiln._checkpoints.shards import Shards
from opkiln._checkpoints.snapshot import Snapshot, read_folder
from opkiln._checkpoints.text_only import has_tower

_IMPORTERS = {
    native.METHOD: native.read_layers,
    "gptq": gptq.read_layers,
    "awq": awq.read_layers,
    "compressed-tensors": compressed_tensors.read_layers,
    "mlx": mlx.read_layers,
    "aqlm": aqlm.read_layers,
    "torchao": torchao.read_layers,
    "bitsandbytes": bitsandbytes.read_layers,
    "modelopt": modelopt.read_layers,
    "mxfp4": mxfp4.read_layers,
}
_ACTIVATION_CHECKS = {
    "compressed-tensors": compressed_tensors.check_activations,
    "modelopt": modelopt.check_activations,
}
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_SMALL_FILES = ("*.json", "*.jinja", "*.tiktoken", *names.TOKENIZER_FILES)


def locate(path_or_hub_id: PathLike, weights: bool = True) -> Path:
    """A model's folder, or its GGUF file, downloaded if need be."""
    path = Path(path_or_hub_id).expanduser()
    if not path.exists():
        if not _may_be_hub_id(path_or_hub_id):
            raise FileNotFoundError(f"there is no model at {path_or_hub_id}")
        name = str(path_or_hub_id)
        path = _download(name, [*_SMALL_FILES, *(["*.safetensors"] if weights else [])])
        if path.is_dir() and not find_file(path, names.CONFIG, names.ADAPTER_CONFIG):
            raise FileNotFoundError(f"{name} has no config.json; for a GGUF, give {name}/FILE.gguf")
    if path.is_file():
        return path.parent if path.suffix.lower() in (".safetensors", ".json") else path
    if find_file(path, names.CONFIG):
        return path
    files = sorted(file for file in path.iterdir() if _is_gguf(file))
    if not files and find_file(path, names.ADAPTER_CONFIG):
        raise CheckpointError(path, "it holds only an adapter; name its base model, with --adapter")
    if not files:
        raise CheckpointError(path, "it holds neither a config.json nor a .gguf file")
    if len({names.numbered_parts(file.name)[0] for file in files}) > 1:
        listed = ", ".join(file.name for file in files)
        raise CheckpointError(path, f"it holds several models; name one of them: {listed}")
    return files[0]


def locate_adapter(path_or_hub_id: PathLike) -> Path:
    """An adapter's folder, given that, one of its files or a hub id."""
    path = Path(path_or_hub_id).expanduser()
    if not path.exists() or not str(path_or_hub_id):
        if not _may_be_hub_id(path_or_hub_id):
            raise FileNotFoundError(f"there is no adapter at {str(path_or_hub_id)!r}")
        path = _download(str(path_or_hub_id), list(names.ADAPTER_FILES), "adapter")
    return (path.parent if path.name.lower() in names.ADAPTER_FILES else path).absolute()


def locate_inputs(model: PathLike, adapter: PathLike | None) -> list[Path]:
    """The checkpoints that a command reads, and so must not write to. The model's is first."""
    return [locate(model), *([] if adapter is None else [locate_adapter(adapter)])]


def open_adapter(path_or_hub_id: PathLike) -> Adapter:
    path = locate_adapter(path_or_hub_id)
    if not path.is_dir() or (adapter := read_folder(path, read_adapter)) is None:
        raise CheckpointError(path, f"an adapter must be a folder with an {names.ADAPTER_CONFIG}")
    return adapter


def _may_be_hub_id(name: PathLike) -> bool:
    if not isinstance(name, str) or not name or name.startswith(("/", ".", "~")):
        return False
    return name.count("/") in (range(2, 9) if _is_gguf(Path(name)) else (0, 1))


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _download(name: str, wanted: list[str], kind: str = "model") -> Path:
    import huggingface_hub

    try:
        if _is_gguf(Path(name)):
            owner, repository, file = name.split("/", 2)
            parts = names.numbered_parts(file)
            paths = [huggingface_hub.hf_hub_download(f"{owner}/{repository}", p) for p in parts]
            return Path(paths[0])
        # Subfolders and Mistral's consolidated files hold the same weights in other forms.
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]
        )
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"there is no {kind} at {name}, and the hub did not supply it: {error}"
        ) from error
    return Path(folder)


def read_config(folder: Path) -> Settings:
    return read_folder(folder, _config_in)


def _config_in(folder: Snapshot) -> Settings:
    return (folder.find(names.CONFIG) or folder.open(names.CONFIG)).settings()


def read_contents(path: Path, replaces_activations: bool, text_only: bool = False) -> Contents:
    """If the caller ``replaces_activations``, the checkpoint's way to round them doesn't count."""
    if not path.is_dir():
        from opkiln._checkpoints.formats import gguf_model

        return gguf_model.read_contents(path)

    contents, shards, method, settings = read_folder(path, _open_files)
    if text_only and has_tower(contents.config):
        shards.tensors = {key: it for key, it in shards.tensors.items() if not is_in_tower(key)}
    if method in _ACTIVATION_CHECKS and not replaces_activations:
        _ACTIVATION_CHECKS[method](shards, settings)
    if method is not None:
        contents.layers = _IMPORTERS[method](shards, settings)
    contents.dense = shards.tensors
    if method == native.METHOD:
        contents.dtype = _DTYPES[contents.config.choice("dtype", _DTYPES, "float32")]
    return contents


def _open_files(folder: Snapshot) -> tuple[Contents, Shards, str | None, Settings]:
    """All but the tensors, whose files stay open. This is quick, so a save seldom meets it."""
    config = _config_in(folder)
    method, settings = _scheme(config, folder)
    if method == native.METHOD:
        native.check_version(settings)  # First, since a newer version may have other files.
    shards = Shards.in_folder(folder, config)
    contents = Contents(shards.path, config, {}, {}, tokenizer_files=folder.tokenizer_files())
    if generation := folder.find(names.GENERATION_CONFIG):
        contents.generation = generation.settings()
    if adapter := read_adapter(folder):
        contents.adapters = [adapter]
    return contents, shards, method, settings


def _scheme(config: Settings, folder: Snapshot) -> tuple[str | None, Settings]:
    """The name of the importer, if the model is quantized, and its settings."""
    if "quantization" in config:
        return "mlx", config.section("quantization")
    key = "compression_config" if "compression_config" in config else "quantization_config"
    settings = config.section(key)
    named = settings.choice("quant_method", _IMPORTERS) if "quant_method" in settings else None
    for method, name in names.SCHEME_FILES.items():
        if named in (None, method) and (file := folder.find(name)):
            separate = file.settings()
            # Either file may leave out what the other says, such as GPTQ's version.
            merged = settings.overlaid_on(separate) if settings.values else separate
            return merged.choice("quant_method", names.SCHEME_FILES, method), merged
    return settings.choice("quant_method", _IMPORTERS) if settings.values else None, settings
