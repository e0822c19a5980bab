"""Finds a checkpoint, tells its format and reads it."""

from pathlib import Path

import torch

from opkiln._base.files import PathLike
from opkiln._checkpoints.contents import Contents
from opkiln._checkpoints.formats import aqlm, awq, compressed_tensors, gptq, mlx, native, torchao
from opkiln._checkpoints.names import TOKENIZER_FILES
from opkiln._checkpoints.settings import CheckpointError, Settings, find_file
from opkiln._checkpoints.shards import Shards

_IMPORTERS = {
    native.METHOD: native.read_layers,
    "gptq": gptq.read_layers,
    "awq": awq.read_layers,
    "compressed-tensors": compressed_tensors.read_layers,
    "mlx": mlx.read_layers,
    "aqlm": aqlm.read_layers,
    "torchao": torchao.read_layers,
}
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
TEXT_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt")
BINARY_VOCABULARIES = ("*.model", "*.tiktoken")


def locate(path_or_hub_id: PathLike, weights: bool = True) -> Path:
    """A model's folder, or its GGUF file, downloaded if need be."""
    path = Path(path_or_hub_id).expanduser()
    if not path.exists():
        name = str(path_or_hub_id)
        is_local = not isinstance(path_or_hub_id, str) or name.startswith(("/", ".", "~"))
        if is_local or name.count("/") not in (range(2, 9) if _is_gguf(path) else (0, 1)):
            raise FileNotFoundError(f"there is no model at {name}")
        return _download(name, weights)
    if path.is_file():
        return path.parent if path.suffix.lower() in (".safetensors", ".json") else path
    if find_file(path, "config.json"):
        return path
    files = sorted(file for file in path.iterdir() if _is_gguf(file))
    if not files:
        raise CheckpointError(path, "it holds neither a config.json nor a .gguf file")
    from opkiln._checkpoints.formats.gguf_file import parts_of

    if len({parts_of(file.name)[0] for file in files}) > 1:
        names = ", ".join(file.name for file in files)
        raise CheckpointError(path, f"it holds several models; name one of them: {names}")
    return files[0]


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _download(name: str, weights: bool) -> Path:
    import huggingface_hub

    try:
        if _is_gguf(Path(name)):
            from opkiln._checkpoints.formats.gguf_file import parts_of

            owner, repository, file = name.split("/", 2)
            parts = parts_of(file)
            paths = [huggingface_hub.hf_hub_download(f"{owner}/{repository}", p) for p in parts]
            return Path(paths[0])
        wanted = [*TEXT_FILES, *BINARY_VOCABULARIES, *(["*.safetensors"] if weights else [])]
        # Subfolders and Mistral's consolidated files hold the same weights in other forms.
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]
        )
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"there is no model at {name}, and the hub did not supply it: {error}"
        ) from error
    if not Path(folder, "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json; for a GGUF, give {name}/FILE.gguf")
    return Path(folder)


def read_config(folder: Path) -> Settings:
    return Settings.read(find_file(folder, "config.json") or folder / "config.json")


def read_contents(path: Path) -> Contents:
    if not path.is_dir():
        from opkiln._checkpoints.formats import gguf_model

        return gguf_model.read_contents(path)

    config = read_config(path)
    method, settings = _scheme(config, path)
    if method == native.METHOD:
        native.check_version(settings)  # First, since a newer version may have other files.
    shards = Shards.in_folder(path)
    layers = {} if method is None else _IMPORTERS[method](shards, settings)
    contents = Contents(shards.path, config, layers, shards.tensors)
    if method == native.METHOD:
        contents.dtype = _DTYPES[config.choice("dtype", _DTYPES, "float32")]
    if generation := find_file(path, "generation_config.json"):
        contents.generation = Settings.read(generation)
    files = {name: find_file(path, name) for name in TOKENIZER_FILES}
    contents.tokenizer_files = {name: file.read_bytes() for name, file in files.items() if file}
    return contents


def _scheme(config: Settings, folder: Path) -> tuple[str | None, Settings]:
    """The name of the importer, if the model is quantized, and its settings."""
    if "quantization" in config:
        return "mlx", config.section("quantization")
    key = "compression_config" if "compression_config" in config else "quantization_config"
    settings = config.section(key)
    named = settings.choice("quant_method", _IMPORTERS) if "quant_method" in settings else None
    for method, name in (("gptq", "quantize_config.json"), ("awq", "quant_config.json")):
        if named in (None, method) and (file := find_file(folder, name)):
            separate = Settings.read(file)
            # Either file may leave out what the other says, such as GPTQ's version.
            merged = settings.overlaid_on(separate) if settings.values else separate
            return merged.choice("quant_method", ("gptq", "awq"), method), merged
    return settings.choice("quant_method", _IMPORTERS) if settings.values else None, settings
