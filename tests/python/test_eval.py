"""opkiln eval."""

import json
import shutil
import types

import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import DATA, tiny_model, tiny_tokenizer

import opkiln
from opkiln._cli import main
from opkiln._quality.scoring import windows_of

TEXT = "the quick brown fox\njumps over the lazy dog\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("eval")
    opkiln.save_model(tiny_model(), folder / "float", tokenizer=tiny_tokenizer())
    (folder / "text").write_text(TEXT)
    (folder / "empty").touch()
    (folder / "binary").write_bytes(b"\x80\x81")
    assert main(["quantize", str(folder / "float"), "-o", str(folder / "_$3"), "--bits", "3"]) == 0
    return folder


@pytest.fixture
def rows(folder, capsys, monkeypatch):
    def run(*arguments):
        assert main(["eval", "float", "--text", "text", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(folder)
    return run


def test_the_figures_follow_their_definitions(rows, device):
    found = rows("--bits", 3, 8, "--context", 16, "--activations", "float", "--device", device)
    ids = torch.tensor(tiny_tokenizer().encode(TEXT))

    def predictions(bits=None):
        model = opkiln.load_model("float")
        if bits is not None:
            opkiln.quantize_(model, bits, activations="float")
        parts = [model(window[None]).logits[0].detach() for window in ids[:-1].split(16)]
        return torch.cat(parts).double().log_softmax(dim=1)

    p = predictions()
    assert [row["name"] for row in found] == ["float", "3 bits", "8 bits"]
    for row, q in zip(found, (p, predictions(3), predictions(8)), strict=True):
        divergence = F.kl_div(q, p, reduction="batchmean", log_target=True).item()
        assert row["tokens"] == len(ids) - 1
        assert row["perplexity"] == pytest.approx(F.nll_loss(q, ids[1:]).exp().item(), rel=1e-4)
        assert row["kl_divergence"] == pytest.approx(divergence, rel=1e-2)
        assert row["top1_agreement"] == pytest.approx(
            (p.argmax(1) == q.argmax(1)).double().mean().item()
        )
    assert found[1]["bytes"] < found[2]["bytes"] < found[0]["bytes"] / 3


def test_a_saved_model_scores_as_it_did_when_made_and_is_plotted(rows, tmp_path):
    _, made, saved = rows("--bits", 3, "--compare", "_$3", "--plot", tmp_path / "plot.SVG")
    assert made | {"name": "_$3"} == saved
    assert all(f">{name}<" in (tmp_path / "plot.SVG").read_text() for name in ("3 bits", "_$3"))
    assert [row["name"] for row in rows("--compare", "_$3")] == ["float", "_$3"]


def test_text_as_people_save_it(rows, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert rows("--text", tmp_path / "text") == rows()


def test_the_table(rows, capsys):
    assert main(["eval", "float", "--text", "text", "--max-tokens", "10"]) == 0
    title, _, first, second = capsys.readouterr().out.splitlines()
    assert title == "10 tokens of text"
    assert first.split()[-2:] == ["0.00000", "100.0%"]
    assert second.startswith("4 bits")


def test_each_window_starts_with_the_prefix():
    expected = [([9, 1, 2], [2, 3]), ([9, 3], [4])]
    assert windows_of([1, 2, 3, 4], 3, [9]) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["_$3"], "is already quantized"),
        (["float", "--text", "empty"], "empty must hold at least two tokens"),
        (["float", "--text", "binary"], "binary: it is not UTF-8"),
        (["float", "--text", "absent"], "absent"),
        (["float", "--context", "9999"], "--context must be at most 2048"),
        (["float", "--plot", "a.txt"], "--plot must end in"),
        (["float", "--rule", "typo=8"], "'typo' matches no layer"),
        (["float", "--compare", "./absent"], "there is no model at ./absent"),
        (["float", "--compare", str(DATA / "checkpoints" / "awq")], "awq has 32 tokens, but"),
    ],
)
def test_bad_input(arguments, message, rows, capsys):
    assert main(["eval", "--text", "text", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_full_disk_is_found_before_the_work(rows, capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
    assert main(["eval", "float", "--text", "text"]) == 1
    assert "score fewer tokens, or set TMPDIR" in capsys.readouterr().err
