"""A family from outside the package. The first test runs docs/families.md."""

import re

import pytest
import torch
from model_support import decoder_of, tiny_model, with_twin, worst_error

import opkiln
from opkiln import families
from opkiln._models import families as table
from support import ROOT, needs_executorch, run_runner


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(table, "_REGISTERED", {})


@needs_executorch
def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPKILN_CACHE", str(tmp_path / "cache"))
    page, names = (ROOT / "docs" / "families.md").read_text(), {}
    for language, code in re.findall(r"^```(cpp|python)\n(.*?)^```", page, re.M | re.S):
        if language == "cpp":
            (tmp_path / code.split()[1]).write_text(code)
        else:
            exec(code, names)
    model, lm = names["model"], names["lm"]
    assert worst_error(decoder_of("afm.pte"), model) < 3e-3
    library = next((tmp_path / "cache").rglob("libafm_*"))
    answer = run_runner("afm.pte", "--tokens", "5,6", "-n", 4, "--ignore-stop", "--ops", library)
    assert answer.stdout.strip() == ",".join(
        map(str, lm.generate([5, 6], 4, ignore_stop=True).tokens)
    )
    opkiln.save_model(model, "saved")
    assert opkiln.LanguageModel("saved").why_not_fused is None


def test_a_function_that_calls_other_ops_is_not_fused():
    model, twin = with_twin(tiny_model("arcee"))

    def mlp(module):
        return families.Custom([module.up_proj], lambda y: torch.relu(y) ** 2, module.down_proj)

    families.register(type(model))(lambda model: families.like_llama(model, mlp=mlp))
    decoder = decoder_of(model)
    assert "calls more than declared ops (relu is no declared op)" in decoder.why_not_fused
    assert worst_error(decoder, twin, prompt=9, steps=2) < 1e-4


def test_an_installed_package_registers_a_class_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "own_family.py").write_text(
        "import transformers\nfrom opkiln import families\n"
        "class Own(transformers.LlamaForCausalLM): pass\n"
        "families.register(Own)(families.like_llama)\n"
    )
    (info := tmp_path / "own-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opkiln.families]\nown = own_family\n")
    monkeypatch.syspath_prepend(tmp_path)
    table._import_installed_families.cache_clear()
    model, twin = with_twin(tiny_model())
    decoder_of(model)
    (model.__class__,) = table._REGISTERED
    decoder = decoder_of(model)
    assert decoder.why_not_fused is None
    assert worst_error(decoder, twin, prompt=9, steps=2) < 3e-3


def test_bad_registrations():
    with pytest.raises(TypeError, match="model_class must be a transformers model's class"):
        families.register("LlamaForCausalLM")
    families.register(type(model := tiny_model()))(lambda model: None)
    with pytest.raises(TypeError, match="LlamaForCausalLM must return a Spec, got None"):
        opkiln.LanguageModel(model)
