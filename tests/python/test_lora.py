"""LoRA with PEFT: training, saving, loading and merging, and ``--adapter``."""

import copy
import json

import pytest
import torch
import transformers
from checkpoint_support import TOKENS, edit_json, edit_tensors, logits, tiny_model, weights_of

import opkiln
from opkiln._cli import main
from support import relative_error

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GPT2 = {"n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
TIED = {"tie_word_embeddings": True}
KINDS = {
    "plain": ("llama", {}, {}),
    "some": ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "bias": "all"}),
    "ranks": ("llama", {}, {"use_rslora": True, "rank_pattern": {"k_proj": 3}, "lora_alpha": 2}),
    "alphas": ("qwen2", {}, {"alpha_pattern": {"layers.1.*": 1}}),
    "bias": ("qwen2", {}, {"target_modules": ["k_proj"], "lora_bias": True}),
    "dora": ("llama", {}, {"use_dora": True}),
    "tied": ("llama", TIED, {"target_modules": ["lm_head", "up_proj"]}),
    "table": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "whole": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "retied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "shared": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": ("gpt2", GPT2, {}),
}
MERGED = ("dora", "table", "shared")  # Even to generate.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tuned(name="plain", quantizes=True, size=0.03):
    """Saves a model as "base", and an adapter with random values as "adapter"."""
    kind, settings, lora = KINDS[name]
    model = tiny_model(kind, **settings)
    if quantizes:
        opkiln.quantize_(model, activations="float")
    opkiln.save_model(model, "base")
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model.eval()


def missed(got, model):
    """The error, as a share of what the adapter does."""
    expected = logits(model)
    return float((got - expected).norm() / (logits(opkiln.load_model("base")) - expected).norm())


@pytest.mark.parametrize("name", KINDS)
def test_each_way_to_apply_an_adapter_agrees_with_peft(name):
    model = tuned(name)
    again = peft.PeftModel.from_pretrained(opkiln.load_model("base"), "adapter")
    assert torch.equal(logits(again), logits(model))
    base = opkiln.load_model("base")
    before = logits(base)
    for source in ("base", base):
        fused = opkiln.LanguageModel(source, adapter="adapter")
        assert (fused.why_not_fused is None) == (name != "conv1d")
        assert missed(fused.logits(TOKENS[0]), model) < (0.15 if name in MERGED else 0.03)
    assert torch.equal(logits(base), before)
    assert main(["quantize", "base", "--adapter", "adapter", "-o", "merged"]) == 0
    opkiln.save_model(again.merge_and_unload(), "unloaded")
    # PEFT's own merge changes both ends of a tie, in float too.
    for folder in ["merged"] + ["unloaded"] * (name not in ("tied", "table", "shared")):
        assert missed(logits(opkiln.load_model(folder)), model) < 0.3


@pytest.mark.parametrize("name", KINDS)
def test_an_adapter_merges_exactly_into_a_float_model(name):
    model = tuned(name, quantizes=False)
    assert missed(logits(opkiln.load_model("base", adapter="adapter")), model) < 1e-3


def test_an_adapter_beside_the_weights_counts_once():
    model = tuned()
    model.save_pretrained("base")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("base")
    assert relative_error(logits(theirs), logits(model)) < 1e-5
    for adapter in (None, "base"):
        got = opkiln.LanguageModel("base", adapter=adapter).logits(TOKENS[0])
        assert relative_error(got, logits(model)[0]) < 3e-3


def test_a_peft_model_generates_on_the_fused_path():
    model = tuned()
    before, fused = logits(model), opkiln.LanguageModel(model)
    assert fused.why_not_fused is None
    assert missed(fused.logits(TOKENS[0]), model) < 0.01
    assert torch.equal(logits(model), before)


def test_a_float32_adapter_on_a_bfloat16_model():
    model = tuned()
    base = opkiln.load_model("base", dtype=torch.bfloat16)
    on_base = opkiln.LanguageModel(base, adapter="adapter")
    for fused in (on_base, opkiln.LanguageModel(peft.PeftModel.from_pretrained(base, "adapter"))):
        assert missed(fused.logits(TOKENS[0]), model) < 0.3


def test_an_adapter_on_a_float_model_meets_the_weights_that_it_was_tuned_on():
    model = tiny_model()
    model.save_pretrained("float")
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained("adapter")
    opkiln.quantize_(model, activations="float", rules={"q_proj": {"bits": 3}})
    assert not any("lora" in name for name in weights_of(model))
    scheme = {"activations": "float", "rules": {"q_proj": {"bits": 3}}}
    got = opkiln.LanguageModel("float", adapter="adapter", **scheme).logits(TOKENS[0])
    assert relative_error(got, logits(model)[0]) < 3e-3


def test_the_commands_apply_an_adapter(capsys):
    model = tuned(size=0.1)
    expected = model.generate(TOKENS, max_new_tokens=6, eos_token_id=None)[0, 8:].tolist()
    assert main(["export", "base", "--adapter", "adapter", "-o", "tuned.pte"]) == 0

    def generated(*words):
        capsys.readouterr()
        prompt = ["--tokens", ",".join(map(str, TOKENS[0].tolist())), "-n", "6", "--ignore-stop"]
        assert main(["generate", *words, *prompt, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["tokens"]

    assert generated("base", "--adapter", "adapter") == generated("tuned.pte") == expected
    assert generated("base") != expected
    for words, message in [
        ("generate tuned.pte --adapter adapter --tokens 1", "takes no adapter"),
        ("generate base --adapter ./absent --tokens 1", "there is no adapter at"),
        ("generate adapter --tokens 1", "holds only an adapter"),
        ("export base --adapter adapter -o adapter/adapter_model.safetensors", "would overwrite"),
        ("quantize base --adapter adapter -o adapter", "that adapter would change it"),
    ]:
        assert main(words.split()) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'ia3'"),
        ({"init_lora_weights": "pissa"}, "changes the base model too"),
        ({"layer_replication": [[0, 2]]}, "layer_replication is set"),
        ({"r": 4}, r"lora_B\.weight has shape"),
        ("model.layers.5.mlp.up_proj.lora_A.weight", "no Linear or Embedding"),
        ("score.weight", r"score\.weight has no place"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(change, message, tmp_path):
    tuned()
    if isinstance(change, dict):
        edit_json(tmp_path / "adapter/adapter_config.json", lambda config: config.update(change))
    else:
        path = tmp_path / "adapter/adapter_model.safetensors"
        edit_tensors(path, lambda tensors: tensors.update({change: torch.ones(8, 64)}))
    with pytest.raises(ValueError, match=message):
        opkiln.LanguageModel("base", adapter="adapter")


@pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_trainer_tunes_an_adapter_that_survives_merging(options):
    def loss(model):
        with torch.no_grad():
            return float(model(TOKENS, labels=TOKENS).loss)

    base = tiny_model(tie_word_embeddings=True)
    opkiln.quantize_(base)
    before, fresh = loss(base), copy.deepcopy(base)
    base = peft.prepare_model_for_kbit_training(base)
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, lora)
    settings = {"max_steps": 20, "save_steps": 20, "learning_rate": 1e-2, "use_cpu": True}
    arguments = transformers.TrainingArguments("run", disable_tqdm=True, **settings | options)
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    loaded = peft.PeftModel.from_pretrained(fresh, "run/checkpoint-20")
    after = loss(loaded)
    assert after < before - 1
    assert loss(loaded.merge_and_unload()) == pytest.approx(after, abs=0.05)


def test_transformers_own_adapter_methods():
    model = tiny_model()
    opkiln.quantize_(model, activations="float")
    opkiln.save_model(model, "base")
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained("adapter")
    other = opkiln.load_model("base")
    other.load_adapter("adapter")
    assert torch.equal(logits(other), logits(model))
    with pytest.raises(ValueError, match="Save the adapter with save_pretrained"):
        opkiln.save_model(model, "base")
