"""Files that the first release wrote. Every later one must open them, so never write them again."""

import json

import pytest
import torch
import transformers
from checkpoint_support import DATA, TOKENS, assert_matches_record
from safetensors.torch import load_file

import opkiln
from opkiln._cli import main
from opkiln._ops import registry
from support import needs_executorch, relative_error, run_runner

PROGRAM = DATA / "text_v1.pte"


def test_schemas_never_change():
    """A .pte holds every argument, so even a new one with a default would break it."""
    ops = [op for op in registry.declarations() if op.library == "opkiln"]
    schemas = {str(op.packet.out._schema) for op in ops}
    assert schemas == set((DATA / "schemas.txt").read_text().splitlines())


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
