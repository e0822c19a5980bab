"""Files that a release wrote. Every later one must open them, so never write them again."""

import json

import pytest
import torch
import transformers
from checkpoint_support import DATA, TOKENS, assert_matches_record
from safetensors.torch import load_file
from torch import nn

import opkiln
from opkiln._cli import main
from opkiln._ops import registry
from support import needs_executorch, relative_error, run_runner

PROGRAM = DATA / "text_v1.pte"
EXPECTED = load_file(DATA / "v1.expected")


def test_a_stored_ops_schema_only_gains_inputs_with_defaults_at_its_end():
    ops = {op.name: op for op in registry.declarations() if op.library == "opkiln"}
    frozen = [torch._C.parse_schema(it) for it in (DATA / "schemas.txt").read_text().splitlines()]
    names = {schema.name.removeprefix("opkiln::") for schema in frozen}
    never_stored = {"_pack_codes", "_quantize", "_sample", "_sample_rows", "_fill_tokens"}
    never_stored |= {"_level_shapes"}
    assert names >= {name for name in ops if not name.endswith("_backward")} - never_stored

    def described(arguments):
        return [(it.name, str(it.real_type), it.default_value, it.is_write) for it in arguments]

    for stored in frozen:
        today = ops[stored.name.removeprefix("opkiln::")].packet.out._schema.arguments
        inputs = sum(not it.kwarg_only for it in stored.arguments)
        gained = [it for it in today[inputs:] if not it.kwarg_only]
        kept = today[:inputs] + today[inputs + len(gained) :]
        assert described(kept) == described(stored.arguments), stored.name
        assert all(it.has_default_value() for it in gained), stored.name


@pytest.mark.parametrize(
    "opener", [opkiln.load_model, transformers.AutoModelForCausalLM.from_pretrained]
)
def test_a_saved_model_with_every_stored_form(opener):
    # One layer rounds its activations, and one at a tie may round either way.
    assert_matches_record(opener(DATA / "saved_v1"), DATA / "saved_v1.expected", tolerance=2e-3)


@needs_executorch
def test_a_program_gives_the_saved_models_logits():
    program = opkiln.load_program(PROGRAM)
    expected = load_file(DATA / "saved_v1.expected")["logits"][0]
    for start, stop in ((0, 5), (5, 6), (6, 8)):
        (found,) = program(TOKENS[0, start:stop], torch.tensor([start]))
        assert relative_error(found, expected[stop - 1]) < 1e-2  # Its KV cache is float16.


@needs_executorch
def test_a_programs_tokenizer_and_chat_template_work_in_both_runners(capsys):
    arguments = [str(PROGRAM), "a cab", "--max-new-tokens", "4", "--json"]
    assert main(["generate", *arguments]) == 0
    for printed in (capsys.readouterr().out, run_runner(*arguments).stdout):
        answer = json.loads(printed)
        assert (answer["prompt"], answer["text"]) == ([0, 4, 2, 6, 30, 1, 0], "....")


def assert_gives(name, found):
    assert relative_error(found, EXPECTED[name]) < 1e-5, name


def test_a_saved_model_whose_tied_embedding_stayed_in_float():
    for opener in (opkiln.load_model, transformers.AutoModelForCausalLM.from_pretrained):
        assert_gives("saved_gemma_v1", opener(DATA / "saved_gemma_v1")(TOKENS).logits)


def test_a_state_dict():
    hidden = (nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 64, bias=False))
    layers = nn.Sequential(nn.Embedding(40, 64), *hidden, nn.Linear(64, 40))
    layers[4].weight = layers[0].weight
    rules = {"1": {"bits": 3, "symmetric": False}, "3": {"bits": 8, "group_size": None}}
    opkiln.quantize_(layers, activations="float", rules=rules)
    layers.load_state_dict(torch.load(DATA / "state_dict_v1.pt"))
    assert_gives("layers", layers(TOKENS))


def test_pickled_modules(tmp_path):
    stored, x = torch.load(DATA / "modules_v1.pt", weights_only=False), EXPECTED["x"]
    assert_gives("layers", stored["layers"](TOKENS))
    assert_gives("aqlm", stored["aqlm"](x))
    assert_gives("weight", stored["weight"].dequantize())
    assert_gives("linear", stored["linear"](x))
    assert_gives("embedding", stored["embedding"](TOKENS % 24))
    assert_gives("llama", stored["llama"](TOKENS).logits)
    assert "quantized 4 of 4 layers" in str(stored["report"])
    assert "Quantized" in repr(stored["layers"]) + repr(stored["embedding"])
    assert isinstance(stored["roi_align"], opkiln.vision.RoIAlign)
    opkiln.save_model(stored["llama"], tmp_path)
    assert_gives("llama", opkiln.load_model(tmp_path)(TOKENS).logits)


@needs_executorch
def test_a_program_on_tensors():
    program = opkiln.load_program(DATA / "tensor_v1.pte")
    outputs = program(EXPECTED["x"], TOKENS, EXPECTED["boxes"])
    assert len(outputs) == 9
    for index, output in enumerate(outputs):
        assert_gives(f"tensor_v1.{index}", output)


@needs_executorch
@pytest.mark.parametrize("name", ["text_float_v1", "text_gpt2_v1"])
@pytest.mark.parametrize(
    ("kind", "options"), [("greedy", []), ("seeded", ["--top-p", "0.9", "--seed", "7"])]
)
def test_a_text_program_gives_its_old_tokens_in_both_runners(name, kind, options, capsys):
    prompt = ["--tokens", ",".join(map(str, TOKENS[0].tolist())), "-n", "12", "--ignore-stop"]
    arguments = [str(DATA / f"{name}.pte"), *prompt, *options, "--json"]
    assert main(["generate", *arguments]) == 0
    for printed in (capsys.readouterr().out, run_runner(*arguments).stdout):
        assert json.loads(printed)["tokens"] == EXPECTED[f"{name}.{kind}"].tolist()


@needs_executorch
@pytest.mark.filterwarnings("ignore:.*exported for Metal")
@pytest.mark.parametrize("name", ["text_v2", "text_metal_v2"])
def test_a_text_program_of_format_2(name):
    logits = opkiln.LanguageModel(DATA / f"{name}.pte").logits(
        [(7 * i + 3) % 48 for i in range(20)]
    )
    assert relative_error(logits, load_file(DATA / "v2.expected")[name]) < 2e-3


@needs_executorch
@pytest.mark.filterwarnings("ignore:.*exported for CUDA")
def test_a_text_program_for_cuda():
    """Its activations are bfloat16, and those of the expected logits were float32."""
    model = opkiln.LanguageModel(DATA / "text_cuda_v2.pte")
    logits = model.logits([(7 * i + 3) % 48 for i in range(20)])
    assert relative_error(logits, load_file(DATA / "text_cuda_v2.expected")["logits"]) < 0.03
