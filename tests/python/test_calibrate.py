"""Calibrated quantization, and widths that fill a size."""

import copy
import json
import threading
import weakref

import pytest
import torch
from checkpoint_support import tiny_model, tiny_tokenizer
from torch import nn

import opkiln
from opkiln._cli import main
from opkiln._quant.calibrate.openings import OPENINGS
from opkiln._quant.calibrate.text import written_examples
from support import relative_error

TEXT = "the quick brown fox\njumps over the lazy dog and runs far away " * 12


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(width=80):
    return nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, 24))


def correlated(rows, width=80):
    mixing = torch.randn(12, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, 12) @ mixing / 3 + 0.1 * torch.randn(rows, width)


def quantized(model, **arguments):
    model = copy.deepcopy(model)
    return model, opkiln.quantize_(model, **arguments)


@torch.no_grad()
def error(model, original, x):
    found, wanted = (getattr(y, "logits", y).float() for y in (model(x), original(x)))
    return float((found - wanted).norm() / wanted.norm())


def size_of(model):
    return sum(it.nbytes for it in {*model.state_dict(keep_vars=True).values()})


def same_state(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize(
    "scheme",
    [
        {},
        {"bits": 1},
        {"bits": 2, "group_size": 16},
        {"bits": 3, "symmetric": False, "group_size": 64},
        {"bits": 6, "group_size": None, "activations": "float"},
    ],
    ids=str,
)
def test_it_halves_the_error_on_new_inputs_in_the_same_bytes(scheme):
    original, x = mlp(), correlated(300)
    plain, plain_report = quantized(original, **scheme)
    model, report = quantized(original, calibration=correlated(1024).split(128), **scheme)
    assert error(model, original, x) < 0.5 * error(plain, original, x)
    assert report.summary() == plain_report.summary() and "calibrated" in str(report)
    plain.load_state_dict(model.state_dict())  # The format is the same.
    assert model.training and not any(it.grad is not None for it in model.parameters())


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_a_language_model_gains_on_any_device(kind, device):
    original = tiny_model(kind, tie_word_embeddings=kind != "llama", head_dim=16).to(device)
    ids = torch.randint(50, (24, 64), device=device)
    plain, _ = quantized(original, bits=3)
    model, report = quantized(original, bits=3, calibration=ids[:16].view(4, 4, 64).unbind()[:2])
    assert error(model, original, ids[16:]) < 0.9 * error(plain, original, ids[16:])
    assert all("calibrated" in it.detail for it in report if it.kind in ("Linear", "Conv1D"))
    assert "smoothed" in str(report)
    is_tied = model.lm_head.packed is model.get_input_embeddings().packed
    assert is_tied == (kind != "llama") and model.device.type == device


def test_self_and_a_size_repeat_by_seed_on_any_device(device):
    original = tiny_model(num_hidden_layers=1, max_position_embeddings=32).to(device)
    arguments = {"size_mb": 0.03, "calibration_tokens": 256}
    first, second, other = (quantized(original, seed=it, **arguments)[0] for it in (1, 1, 2))
    assert same_state(first, second) and not same_state(first, other)


def test_folding_keeps_the_function_and_spares_a_norm_that_others_read():
    class Block(nn.Module):
        def __init__(self, reuses):
            super().__init__()
            self.norm, self.layer, self.reuses = nn.LayerNorm(64), nn.Linear(64, 64), reuses
            self.norm.weight.data = torch.logspace(-1, 1, 64)[torch.randperm(64)]
            nn.init.normal_(self.norm.bias)

        def forward(self, x):
            normed = self.norm(x)
            return self.layer(normed) + (normed if self.reuses else x)

    for reuses in (False, True):
        original, x = Block(reuses), torch.randn(512, 64)
        model, report = quantized(original, bits=8, activations="float", calibration=x)
        assert ("smoothed" in str(report)) == (not reuses)
        assert error(model, original, torch.randn(64, 64)) < 0.005


@pytest.mark.parametrize("has_norm", [False, True])
def test_an_outlier_feature_is_smoothed_or_kept_in_float(has_norm):
    layer, sizes = nn.Linear(128, 64, bias=False), torch.ones(128)
    sizes[5] = 1000
    layer.weight.data /= sizes
    original, x = layer, torch.randn(600, 128)
    if has_norm:
        original = nn.Sequential(nn.RMSNorm(128), layer)
        original[0].weight.data = sizes
    else:
        x = x * sizes
    model, report = quantized(original, bits=8, calibration=x[:500])
    assert error(quantized(original, bits=8)[0], original, x[500:]) > 0.2
    assert error(model, original, x[500:]) < (0.03 if has_norm else 0.12)
    assert ("smoothed" if has_norm else "float activations") in str(report)


@pytest.mark.parametrize("norm_is_first", [False, True])
def test_a_layer_corrects_the_error_in_the_residual_that_it_joins(norm_is_first):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.rough, self.fine = nn.Linear(64, 64), nn.Linear(64, 64)
            self.first, self.last = nn.LayerNorm(64), nn.LayerNorm(64)

        def forward(self, x):
            rough = self.rough(x)
            normed = self.first(rough)
            y = self.fine(x + 0 * normed)  # Its own input is exact.
            y += rough if norm_is_first else normed
            return self.last(y)

    original, x, rules = Block(), torch.randn(2048, 64), {"fine": {"bits": 8}}
    plain, _ = quantized(original, bits=3, rules=rules)
    model, _ = quantized(original, bits=3, rules=rules, calibration=x[256:])
    assert error(model, original, x[:256]) < 0.4 * error(plain, original, x[:256])


def test_a_token_that_starts_or_ends_every_sequence_is_kept_best():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(128, 128, bias=False)

        def forward(self, x, attention_mask=None):
            return self.layer(x)

    original, x, ends = Encoder(), torch.randn(8, 300, 128), torch.randn(2, 128)
    lengths = torch.arange(250, 258)
    x[:, 0], x[torch.arange(8), lengths - 1] = ends
    mask = torch.arange(300) < lengths[:, None]
    model, _ = quantized(original, calibration={"x": x, "attention_mask": mask})
    usual = error(model, original, torch.randn(64, 128))
    assert all(error(model, original, end) < 0.4 * usual for end in ends)


class Narrowed(nn.Module):
    """Only a few directions of a layer's output reach the model's."""

    def __init__(self, layer, width):
        super().__init__()
        self.layer = layer
        self.register_buffer("directions", torch.randn(width, 6))

    def forward(self, x):
        return self.layer(x) @ self.directions


@pytest.mark.parametrize("scheme", [{}, {"symmetric": False}, {"levels": "nf4"}], ids=str)
@pytest.mark.parametrize("width", [90, 1030])
def test_rows_make_up_for_each_other_where_the_inputs_give_no_help(width, scheme, device):
    original, x = Narrowed(nn.Linear(40, width), width).to(device), torch.randn(4096, 40).to(device)
    model, _ = quantized(original, calibration=x[256:], **scheme)
    plain, _ = quantized(original, **scheme)
    assert error(model, original, x[:256]) < 0.6 * error(plain, original, x[:256])


def test_an_embedding_is_calibrated_also_for_tokens_that_no_example_has(device):
    original, ids = Narrowed(nn.Embedding(200, 64), 64).to(device), torch.arange(200).to(device)
    model, report = quantized(original, calibration=ids[:100].repeat(8))
    plain, _ = quantized(original)
    assert error(model, original, ids[100:]) < 0.5 * error(plain, original, ids[100:])
    assert "calibrated" in str(report)


def test_a_model_without_gradients_is_calibrated_with_a_warning():
    original, x = mlp(), correlated(300)
    original.register_forward_hook(lambda _model, _args, y: torch.from_numpy(y.numpy()))
    with pytest.warns(UserWarning, match="calibration left out (gradients|distillation)"):
        model, _ = quantized(original, calibration=correlated(1024))
    assert error(model, original, x) < 0.5 * error(quantized(original)[0], original, x)


@pytest.mark.parametrize("factor", [1e-15, 1e-21, 1e-23, 1e-30])
@pytest.mark.parametrize("where", ["inputs", "last rows", "features"])
def test_vanishing_inputs_and_gradients_do_no_harm(where, factor):
    original, x, mask = nn.Linear(80, 48), torch.randn(400, 80), torch.ones(400, 48)
    if where == "last rows":
        mask[200:] = factor
    elif where == "features":
        mask[:, 4:], mask[:, -1] = factor, 0
    original.register_forward_hook(lambda _layer, _args, y: y * mask)
    data = x.index_fill(1, torch.tensor(0), 0) * factor if where == "inputs" else x
    model, _ = quantized(original, calibration=data)
    assert error(model, original, x) < 1.25 * error(quantized(original)[0], original, x)


def test_many_rows_of_few_images_do_no_harm():
    def images(count):  # An image's patches are nearly alike.
        return torch.randn(count, 1, 128) + 0.1 * torch.randn(count, 200, 128)

    original, x = nn.Linear(128, 64), images(64)
    model, _ = quantized(original, calibration=images(64).split(1))
    assert error(model, original, x) < 1.1 * error(quantized(original)[0], original, x)


def test_a_dead_feature_keeps_its_weights_and_one_row_does_no_harm():
    original, x = mlp(), torch.randn(400, 80)
    plain = error(quantized(original)[0], original, x)
    dead = torch.randn(400, 80).index_fill(1, torch.tensor([0, 40]), 0)
    for data in (dead, torch.randn(1, 80), torch.zeros(8, 80)):
        model, _ = quantized(original, calibration=data)
        assert error(model, original, x) < 1.25 * plain
        assert relative_error(model[0].packed.dequantize()[:, 0], original[0].weight[:, 0]) < 0.3


def test_shared_routed_and_unused_layers():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.left, self.right, self.unused = (nn.Linear(80, 80) for _ in range(4))

        def forward(self, x, goes_left):
            x = self.shared(input=self.shared(x))
            return {"y": (self.left if goes_left else self.right)(x)}

    original, x = Odd(), correlated(200)
    examples = [(correlated(200), index % 2) for index in range(4)]
    with torch.inference_mode():
        model, report = quantized(original, calibration=iter(examples))
    plain, _ = quantized(original)
    assert ["not calibrated" in it.detail for it in report] == [False, False, False, True]
    for side in (0, 1):
        found, worse, wanted = (it(x, side)["y"] for it in (model, plain, original))
        assert (found - wanted).norm() < 0.6 * (worse - wanted).norm()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": torch.empty(0, 80)}, "calibration is empty"),
        ({"calibration": [torch.ones(2, 80), torch.full((2, 80), torch.nan)]}, "1 holds NaN"),
        ({"calibration": [torch.ones(2, 80), torch.ones(2, 7)]}, "fails on an example"),
        ({"calibration": torch.full((2, 80), 1e30)}, "too large"),
        ({"calibration": [torch.ones(1, 80)] * 513}, "over 512 examples"),
        ({"calibration": 3}, "must be example inputs"),
        ({"calibration": "self"}, "causal language model"),
        ({"size_mb": 1}, "must be example inputs"),
        ({"size_mb": float("nan")}, "size_mb must be positive"),
        ({"size_mb": 1, "bits": 3}, "leave bits and levels"),
        ({"size_mb": 0.001, "calibration": torch.ones(2, 80)}, "at 2 bits this model takes 0.00"),
    ],
)
def test_bad_calibration_leaves_the_model_as_it_was(arguments, message):
    model, threads = mlp(), threading.active_count()
    original, weight = copy.deepcopy(model), model[0].weight
    with pytest.raises((TypeError, ValueError), match=message):
        opkiln.quantize_(model, **arguments)
    assert same_state(model, original) and model[0].weight is weight
    assert type(model[0]) is nn.Linear and threading.active_count() <= threads + 1  # tqdm's.


def test_a_size_gives_its_bits_to_the_layer_that_matters():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.quiet, self.loud, self.ruled = (nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            return self.quiet(x) + 16 * self.loud(x) + self.ruled(x)

    original, x, rules = Sum(), torch.randn(512, 64), {"ruled": {"bits": 3}}
    even, _ = quantized(original, bits=5, rules=rules, calibration=x)
    model, report = quantized(original, size_mb=size_of(even) / 1e6, rules=rules, calibration=x)
    assert [it.detail[:6] for it in report] == ["3 bits", "7 bits", "3 bits"]
    assert size_of(model) == size_of(even)
    assert error(model, original, x) < 0.6 * error(even, original, x)


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=64, tie_word_embeddings=True)
    opkiln.save_model(model, "float", tokenizer=tiny_tokenizer())
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    return tmp_path


def test_the_command_the_function_and_the_language_model_agree(checkpoint):
    assert main(["quantize", "float", "-o", "out", "--calibrate", "text"]) == 0
    source = opkiln.load_model("float")
    model, _ = quantized(source, calibration=TEXT)
    assert same_state(opkiln.load_model("out"), model)
    wanted = opkiln.LanguageModel("out").logits([3, 4, 5])
    for given in ("float", source):
        lm = opkiln.LanguageModel(given, calibration=checkpoint / "text")
        assert lm.why_not_fused is None and torch.equal(lm.logits([3, 4, 5]), wanted)
    assert same_state(source, opkiln.load_model("float"))


def test_a_plainly_rounded_weight_is_freed_when_its_layer_is_calibrated():
    model, seen = mlp(), []

    def watch(layer, _args):
        seen.append(weakref.ref(layer.packed))
        assert len({it() for it in seen} - {None}) == 1

    model[0].register_forward_pre_hook(watch)
    opkiln.quantize_(model, calibration=correlated(256))
    assert seen[0]() is None


def test_the_model_continues_openings_and_random_tokens():
    class Bytes:
        start_tokens = [1]  # noqa: RUF012

        def encode_text(self, text):
            return [it % 50 for it in text.encode()]

    model, tokenizer = tiny_model(num_hidden_layers=1, max_position_embeddings=17), Bytes()
    with torch.no_grad():
        examples = written_examples(model, tokenizer, 128, torch.Generator().manual_seed(0))
    rows = [example.args[0][0].tolist() for example in examples]
    openings = [tokenizer.encode_text(it)[:8] for it in OPENINGS]
    assert [row[1:9] in openings for row in rows] == [False, True, True, True] * 2
    assert all(len(row) == 17 and row[0] == 1 and min(row) >= 0 for row in rows)


def test_a_size_holds_for_the_file_and_eval_plots_it(checkpoint, capsys):
    options = ["--size-mb", "0.032", "--calibrate", "text"]
    assert main(["quantize", "float", "-o", "out", "--report", *options]) == 0
    assert "width chosen for the size" in capsys.readouterr().err
    assert 30_000 < (checkpoint / "out" / "model.safetensors").stat().st_size <= 32_000
    command = ["eval", "float", "--text", "text", "--json", "--plot", "plot.svg", "--bits", "2"]
    assert main([*command, *options]) == 0
    _, narrow, sized = json.loads(capsys.readouterr().out)
    assert sized["bytes"] <= 32_000 and sized["kl_divergence"] < narrow["kl_divergence"]
    assert "0.032 MB budget" in (checkpoint / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "too short"), (b"a fox", "5 tokens"), (b"\x80", "not UTF-8")]
)
def test_a_bad_text_file_is_named(checkpoint, capsys, data, message):
    (checkpoint / "bad").write_bytes(data)
    assert main(["quantize", "float", "-o", "out", "--calibrate", "bad"]) != 0
    said = capsys.readouterr().err
    assert message in said and "bad" in said and not (checkpoint / "out").exists()


def test_an_adapter_is_calibrated_with_the_model_or_trained_on_the_result(checkpoint):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(opkiln.load_model("float"), config)
    tuned.save_pretrained("adapter")
    wanted = tuned(torch.tensor([[3, 4, 5]])).logits[0].detach()
    options = ["--bits", "8", "--calibrate", "text"]
    assert main(["quantize", "float", "-o", "merged", "--adapter", "adapter", *options]) == 0
    apart = opkiln.LanguageModel("float", adapter="adapter", bits=8, calibration=TEXT)
    for lm in (apart, opkiln.LanguageModel("merged")):
        assert relative_error(lm.logits([3, 4, 5]), wanted) < 0.05
    in_memory = opkiln.load_model("float")
    opkiln.quantize_(in_memory, bits=8, calibration=TEXT)
    for source in ("merged", in_memory):
        with pytest.raises(ValueError, match=r"adapter_config\.json: calibration rescaled"):
            opkiln.LanguageModel(source, adapter="adapter")
    again = peft.get_peft_model(opkiln.load_model("merged"), config)
    again.save_pretrained("later")
    found = opkiln.LanguageModel("merged", adapter="later").logits([3, 4, 5])
    assert relative_error(found, again(torch.tensor([[3, 4, 5]])).logits[0].detach()) < 0.05
    assert main(["quantize", "merged", "-o", "again", "--size-mb", "1"]) != 0
