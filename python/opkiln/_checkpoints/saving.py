"""Saves a model so that a crash or a full disk harms nothing."""

import codecs
import contextlib
import copy
import filecmp
import shutil
from pathlib import Path
from typing import Any

import safetensors

from opkiln._base.files import PathLike, cleaning_up_on_sigterm, copy_permissions, target_of
from opkiln._checkpoints import names
from opkiln._checkpoints.destination import check_destination, not_of_a_model, old_model_files
from opkiln._checkpoints.lone_tokenizer import check_serves, lone_tokenizer, other_tokenizer
from opkiln._checkpoints.origin import tokenizer_files_of
from opkiln._checkpoints.replacement import Replacement, staging
from opkiln._checkpoints.settings import CheckpointError, Settings


def save_model(model: Any, folder: PathLike, *, tokenizer: Any = None) -> None:
    """Writes a transformers model as a Hugging Face folder, which :func:`load_model` opens.

    A model that is already in ``folder`` is replaced in one step, with its tokenizer. No other file
    is touched: one that is in the way is an error.

    Args:
        tokenizer: saved beside the model. By default, one that was saved in ``folder`` with no
            model, or else that of the checkpoint the model came from.
    """
    write_model(model, Path(folder).expanduser(), tokenizer)


def write_model(model: Any, folder: Path, tokenizer: Any = None) -> list[Path]:
    """Returns the new files."""
    from transformers import PreTrainedModel

    from opkiln._checkpoints.reopening import check_opens

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; "
            + (
                "save the adapter with its save_pretrained(), or merge_and_unload() first"
                if hasattr(model, "peft_config")
                else "save any other module through its state_dict()"
            )
        )
    check_destination(folder)
    check_opens(model)
    target = target_of(folder)
    is_new = not target.exists()
    with cleaning_up_on_sigterm():
        try:
            target.mkdir(parents=True, exist_ok=True)
            with staging(target) as stage:
                _write_tokenizer(model, tokenizer, stage)  # First, since it may be refused.
                _write_weights(model, stage)
                replacement = _plan(target, stage)
                replacement.commit(target)
        except safetensors.SafetensorError as error:
            raise OSError(f"can't write {folder}: {error}") from error
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, str(folder)) from error
        finally:
            if is_new:
                with contextlib.suppress(OSError):  # Only if the save left it empty.
                    target.rmdir()
    return [target / name for name in replacement.new]


def _write_weights(model: Any, stage: Path) -> None:
    from transformers import GenerationConfig

    from opkiln._checkpoints.config import make_generation_config, quiet_transformers

    # transformers loads settings that it won't save, such as a temperature with no do_sample.
    plain = copy.copy(model)
    plain.generation_config = GenerationConfig()
    with quiet_transformers():
        plain.save_pretrained(stage, max_shard_size="5GB")
    if not model.can_generate():
        return
    text = model.generation_config.to_json_string(keys_to_pop=["compile_config"]).encode()
    try:
        settings = Settings.parse(text, Path("generation_config"))
        make_generation_config(settings, settings)
    except CheckpointError as error:
        raise ValueError(f"the saved model would not open: {error}") from None
    (stage / names.GENERATION_CONFIG).write_bytes(text)


def _write_tokenizer(model: Any, tokenizer: Any, stage: Path) -> None:
    folder = stage.parent
    lone = {path: stage / path.relative_to(folder) for path in lone_tokenizer(folder)}
    if tokenizer is not None:
        tokenizer.save_pretrained(stage)
        if not all(new.exists() and filecmp.cmp(old, new, False) for old, new in lone.items()):
            raise other_tokenizer(folder)
    elif lone:
        size = getattr(model.config.get_text_config(), "vocab_size", None)
        check_serves(folder, tokenizer_files_of(model), size)
        for old, new in lone.items():  # A reader of an unfinished save sees only its files.
            new.parent.mkdir(exist_ok=True)
            shutil.copyfile(old, new)
    else:
        for name, data in tokenizer_files_of(model).items():
            is_text = name.endswith((".json", ".jinja", ".txt"))
            (stage / name).parent.mkdir(exist_ok=True)
            # transformers takes a byte-order mark for text.
            (stage / name).write_bytes(data.removeprefix(codecs.BOM_UTF8) if is_text else data)


def _plan(folder: Path, stage: Path) -> Replacement:
    """Gives each new file the mode and owner of the one that it stands for."""
    old = [path.relative_to(folder).as_posix() for path in old_model_files(folder)]
    new = sorted(it.relative_to(stage).as_posix() for it in stage.rglob("*") if it.is_file())
    weights = [folder / name for name in old if name.lower().endswith(".safetensors")]
    for name in new:
        there, is_weights = folder / name, name.endswith(".safetensors")
        if there.exists() and name not in old and not _is_part_of(there, old, stage / name):
            raise not_of_a_model(there)
        # safetensors makes its files private, whatever the umask is.
        like = [there, *(weights if is_weights else ()), stage / names.CONFIG]
        copy_permissions(next(path for path in like if path.exists()), stage / name)
    return Replacement(stage.name, new, [name for name in old if name not in new])


def _is_part_of(path: Path, old: list[str], new: Path) -> bool:
    """Whether a file that the old model does not list by this name may go all the same."""
    if not path.is_file():
        return False
    is_respelled = any(it.exists() and it.samefile(path) for it in map(path.parent.joinpath, old))
    has_tokenizer = not set(old).isdisjoint(names.VOCABULARIES)
    is_rare_part = has_tokenizer and path.name in names.RARE_TOKENIZER_PARTS
    return is_respelled or is_rare_part or filecmp.cmp(path, new, shallow=False)
