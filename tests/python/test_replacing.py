"""A save replaces one model in one step, and harms no other file."""

import errno
import itertools
import os
import resource
import shutil
import signal
import stat
import sys

import pytest
import torch
from checkpoint_support import DATA, logits, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

import opkiln
from opkiln._checkpoints import snapshot
from opkiln._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
WRITES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models():
    """They differ in their configs and in their weights, but either fits the other's files."""
    pair = [tiny_model(num_hidden_layers=1, rms_norm_eps=eps) for eps in (1e-6, 0.1)]
    for model in pair:
        opkiln.quantize_(model)
    return pair


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def which(opened, models):
    return [torch.equal(logits(opened), logits(model)) for model in models].index(True)


def test_only_the_old_models_files_go(models, tmp_path):
    models[0].save_pretrained(".", max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(".")
    mine = ["model_epoch3.safetensors", "word2vec.model", "vocab.py", "notes/config.json"]
    (tmp_path / "notes").mkdir()
    for name in mine:
        (tmp_path / name).write_text("mine")
    before = [path.stat().st_ino for path in (tmp_path, tmp_path / "notes")]
    opkiln.save_model(models[1], ".")
    new = ["config.json", "generation_config.json", "model.safetensors"]
    assert contents(tmp_path).keys() == {tmp_path / name for name in mine + new}
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert [path.stat().st_ino for path in (tmp_path, tmp_path / "notes")] == before
    assert which(opkiln.load_model("."), models) == 1


@pytest.mark.parametrize("name", ["config.json", "Vocab.txt", "model.safetensors"])
def test_a_users_file_is_refused_before_the_model_is_read(name, tmp_path, capsys):
    (tmp_path / name).write_text("{}")
    assert main(["quantize", "./absent", "-o", "."]) == 1
    assert f"its {name} is not part of a model" in capsys.readouterr().err
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_tokenizer_that_was_saved_first_is_kept(models, tmp_path):
    opkiln.save_model(models[0], "source", tokenizer=(tokenizer := tiny_tokenizer()))
    tokenizer.add_tokens(["ab"])
    saves = {
        "none": lambda: opkiln.save_model(models[0], "none"),
        "own": lambda: opkiln.save_model(opkiln.load_model("source"), "own"),
        "given": lambda: opkiln.save_model(models[0], "given", tokenizer=tokenizer),
        "command": lambda: main(["quantize", "source", "-o", "command"]),
    }
    for folder, save in saves.items():
        tokenizer.save_pretrained(folder)
        before = contents(tmp_path / folder)
        save()
        assert contents(tmp_path / folder).items() > before.items()
        assert opkiln.LanguageModel(folder).encode("ab a") == [29, 1, 3]


def test_another_models_tokenizer_is_refused(models, tmp_path, capsys):
    tiny_tokenizer().save_pretrained("out")
    before = contents(tmp_path / "out")
    assert main(["quantize", str(DATA / "saved_v1"), "-o", "out"]) == 1
    assert "is not this model's" in capsys.readouterr().err
    (other := tiny_tokenizer()).add_tokens(["ab"])
    for model, tokenizer in ((tiny_model(vocab_size=20), None), (models[0], other)):
        with pytest.raises(FileExistsError, match="is not this model's"):
            opkiln.save_model(model, "out", tokenizer=tokenizer)
    assert contents(tmp_path / "out") == before


def test_a_pipe_is_not_replaced(models, tmp_path):
    opkiln.save_model(models[0], ".")
    (pipe := tmp_path / "generation_config.json").unlink()
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="it is a pipe"):
        opkiln.save_model(models[1], ".")
    assert pipe.is_fifo()


def test_files_keep_their_mode_and_owner(models, tmp_path):
    def permissions(path):
        return stat.S_IMODE(path.stat().st_mode), path.stat().st_uid

    opkiln.save_model(models[0], ".")
    (tmp_path / "usual").touch()
    assert {permissions(path) for path in tmp_path.iterdir()} == {permissions(tmp_path / "usual")}
    for path in tmp_path.iterdir():
        path.chmod(0o640)
        os.chown(path, os.geteuid() or 1234, -1)
    opkiln.save_model(models[1], ".")
    assert {permissions(path) for path in tmp_path.iterdir()} == {(0o640, os.geteuid() or 1234)}


def test_a_model_keeps_its_own_tokenizer_when_its_folder_changes(models, tmp_path):
    opkiln.save_model(models[0], "a", tokenizer=tiny_tokenizer())
    first = opkiln.load_model("a")
    opkiln.save_model(models[1], "a")
    opkiln.save_model(first, "b")
    assert not opkiln.LanguageModel("a").has_tokenizer
    assert opkiln.LanguageModel("b").encode("a b") == [3, 1, 4]


def test_a_full_disk_leaves_the_old_model(models, tmp_path):
    opkiln.save_model(models[0], "model")
    before = contents(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        for folder in ("model", "model2"):
            with pytest.raises(OSError, match=f"model.*{os.strerror(errno.EFBIG)}"):
                opkiln.save_model(models[1], folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before and not (tmp_path / "model2").exists()


def save_until(step, number, model, folder):
    """Whether the signal came. It is sent just before the save's ``step``th change of a name."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def stop(event, arguments):
            if event in WRITES and str(folder) in str(arguments[0]) and next(steps) == step:
                os.kill(os.getpid(), number)

        try:
            torch.set_num_threads(1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sys.addaudithook(stop)
            opkiln.save_model(model, folder)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -number)
    return status != 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_at_any_step_leaves_one_model(number, models, tmp_path):
    models[0].save_pretrained("old", max_shard_size="30KB")
    tiny_tokenizer().save_pretrained("old")
    found = []
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"step{step}")
        if not save_until(step, number, models[1], folder):
            break
        found.append(which(opkiln.load_model(folder), models))
        assert opkiln.LanguageModel(folder).has_tokenizer == (found[-1] == 0)
        try:
            assert which(AutoModelForCausalLM.from_pretrained(folder), models) == found[-1]
        except OSError:
            assert number == signal.SIGKILL
        if number == signal.SIGKILL:
            opkiln.save_model(models[0], folder)
        assert not list(folder.glob(".*"))
    assert found == sorted(found) and found.count(0) > 1 and found.count(1) > 4


def test_a_save_at_any_moment_of_a_load_leaves_it_one_model(models, monkeypatch):
    open_file, read_into = snapshot.OpenFile.__init__, snapshot.OpenFile._read_into

    def meeting_a_save(function):
        def run(*arguments):
            if next(steps) == step:
                opkiln.save_model(models[1], f"step{step}")
            return function(*arguments)

        return run

    models[0].save_pretrained("old", max_shard_size="30KB")
    monkeypatch.setattr(snapshot.OpenFile, "__init__", meeting_a_save(open_file))
    monkeypatch.setattr(snapshot.OpenFile, "_read_into", meeting_a_save(read_into))
    found = []
    for step in (*range(12), 20, 30):
        steps = itertools.count()
        found.append(which(opkiln.load_model(shutil.copytree("old", f"step{step}")), models))
    assert (found[0], found[-1]) == (1, 0)


@pytest.mark.parametrize(
    "command",
    [
        "quantize m -o m",
        "quantize m/model.safetensors -o link/",
        "quantize links -o m",
        "quantize m -o absent/../m",
        "export m -o dangling.pte",
        "export m -o link/model.safetensors",
        "export m/config.json -o m/../m/generation_config.json",
        "export m -o m/tokenizer.json",
        "export links -o m/model.safetensors",
        "export m -o hard.pte",
        "export g -o g/qwen3.gguf",
        "eval m --text m/config.json --plot soft.png",
        "eval links --text text.svg --plot text.svg",
    ],
)
def test_no_command_overwrites_its_source(command, tmp_path, capsys):
    tiny_model().save_pretrained("m")
    shutil.copytree(tmp_path / "m", "links", copy_function=os.symlink)
    (tmp_path / "g").mkdir()
    shutil.copy(DATA / "checkpoints" / "qwen3.gguf", "g")
    (tmp_path / "link").symlink_to("m")
    (tmp_path / "dangling.pte").symlink_to("absent/../m/model.safetensors")
    (tmp_path / "hard.pte").hardlink_to("m/model.safetensors")
    (tmp_path / "soft.png").symlink_to("m/model.safetensors")
    (tmp_path / "text.svg").write_text("a b")
    before = contents(tmp_path)
    assert main(command.split()) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_language_model_spares_its_source():
    tiny_model().save_pretrained("m")
    for source in ("m", AutoModelForCausalLM.from_pretrained("m")):
        with pytest.raises(ValueError, match="would overwrite the model"):
            opkiln.LanguageModel(source).export("m/model.safetensors")
