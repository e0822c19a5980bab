"""transformers' own generate, after fuse_."""

import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers
from model_support import FAMILIES, cache_of, tiny_model, with_twin
from text_support import trained_tokenizer

import opkiln
from support import relative_error

PROMPT = torch.tensor([[5, 80, 7, 120, 9] * 9])
SETTINGS = {"max_new_tokens": 12, "eos_token_id": None, "pad_token_id": 0}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def pair(family="llama3", device="cpu"):
    """A fused model, and a copy from before."""
    model = with_twin(tiny_model(family))[0].to(device)
    plain = copy.deepcopy(model)
    assert opkiln.fuse_(model) is model
    return model, plain


def fused_generate(model, *args, **settings):
    """It must neither warn nor run transformers' layers."""
    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(type(model.model), "forward", None)
        return model.generate(*args, **SETTINGS | settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_and_the_returned_cache_are_those_of_before(family, device):
    model, plain = pair(family, device)
    prompt = PROMPT.to(device)
    found, expected = (
        fused_generate(model, prompt, **DETAILS),
        plain.generate(prompt, **SETTINGS, **DETAILS),
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert relative_error(torch.cat(found.logits), torch.cat(expected.logits)) < 3e-3
    for ours, theirs in zip(cache_of(found).layers, cache_of(expected).layers, strict=True):
        if ours.keys is theirs.keys is None:  # It reads another layer's.
            continue
        assert relative_error(ours.keys, theirs.keys) < 3e-3
        assert relative_error(ours.values, theirs.values) < 3e-3
    assert torch.equal(model(prompt).logits, plain(prompt).logits)


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_a_padded_batch_is_served(family, device):
    model, plain = pair(family, device)
    mask = (torch.arange(45) >= torch.tensor([[0], [44], [7]])).long()
    inputs = (PROMPT + torch.arange(3)[:, None]) * mask
    settings = {"inputs": inputs.to(device), "attention_mask": mask.to(device)}
    first = plain.generate(**SETTINGS | settings)
    settings |= DETAILS | {"eos_token_id": first[0, -4].item()}  # One row then ends early.
    found, expected = fused_generate(model, **settings), plain.generate(**SETTINGS | settings)
    assert torch.equal(found.sequences, expected.sequences)
    assert relative_error(torch.cat(found.logits), torch.cat(expected.logits)) < 3e-3
    ours, theirs = (cache_of(it).layers[1].keys for it in (found, expected))
    assert relative_error(ours[2, :, 7:], theirs[2, :, 7:]) < 3e-3
    results, settings = [], SETTINGS | {"num_return_sequences": 3, "do_sample": True}
    for generate in (lambda **it: fused_generate(model, **it), plain.generate):
        torch.manual_seed(1)
        results.append(generate(inputs=PROMPT.to(device), **settings))
    assert torch.equal(*results)


def test_streamers_processors_criteria_and_sampling_still_work(device):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    model, plain = pair(device=device)
    results = []
    for generate in (lambda **it: fused_generate(model, **it), plain.generate):
        torch.manual_seed(1)
        generate(
            input_ids=PROMPT.to(device),
            streamer=(streamer := Streamer()),
            do_sample=True,
            top_k=3,
            repetition_penalty=1.3,
            logits_processor=transformers.LogitsProcessorList([lambda _, scores: -scores]),
            stopping_criteria=transformers.StoppingCriteriaList(
                [lambda ids, _: ids[:, 50:].any(1)]
            ),
            **SETTINGS,
        )
        results.append(streamer)
    assert results[0] == results[1]
    assert len(results[0]) == 52


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted generation"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2)}, "beam search"),
        ({"attention_mask": (torch.arange(45) != 3).long()[None]}, "padded"),
        ({"position_ids": 2 * torch.arange(45)[None]}, "position_ids"),
        ({"inputs": None, "inputs_embeds": torch.ones(1, 3, 128)}, "inputs_embeds"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"cache_implementation": "static"}, "another kind of cache"),
        ({"use_cache": False}, "or for none"),
    ],
)
def test_a_call_that_cannot_be_served_runs_as_before_with_one_warning(settings, reason):
    model, plain = pair()
    settings = {"inputs": PROMPT, **SETTINGS, "max_new_tokens": 4} | settings
    with pytest.warns(
        UserWarning, match=f"opkiln: generate runs as before, because .*{reason}"
    ) as said:
        found = [model.generate(**settings) for _ in range(2)]
    assert sum("opkiln" in str(warning.message) for warning in said) == 1
    expected = plain.generate(**settings)
    assert torch.equal(*(getattr(it, "sequences", it) for it in (found[1], expected)))
    assert torch.equal(fused_generate(model, PROMPT), plain.generate(PROMPT, **SETTINGS))


def test_another_architecture_runs_as_before():
    model = tiny_model("gpt_neox")
    expected = model.generate(PROMPT, **SETTINGS)
    with pytest.warns(UserWarning, match="GPTNeoXForCausalLM is not fused") as said:
        assert torch.equal(opkiln.fuse_(model).generate(PROMPT, **SETTINGS), expected)
    assert len(said) == 1
    with pytest.raises(TypeError, match="model must be a transformers model"):
        opkiln.fuse_(torch.nn.Linear(2, 2))


def test_later_changes_to_the_model_count():
    def logits(generate, *model):
        return torch.cat(generate(*model, PROMPT, **SETTINGS, **DETAILS).logits[:1])

    model, plain = opkiln.fuse_(tiny_model("llama2")), tiny_model("llama2")
    plain.load_state_dict(model.state_dict())
    for change in [
        lambda it: None,
        lambda it: opkiln.quantize_(it, bits=3, activations="float"),
        lambda it: it.model.layers[0].self_attn.v_proj.bias.detach().mul_(-3),
        lambda it: it.model.layers[1].self_attn.v_proj.bias.data.mul_(-3),
    ]:
        change(model), change(plain)
        assert relative_error(logits(fused_generate, model), logits(plain.generate)) < 3e-3
    model.model.norm.register_forward_hook(lambda *call: -call[2])
    with pytest.warns(UserWarning, match="has a hook"):
        assert relative_error(-logits(model.generate), logits(plain.generate)) < 1e-5


def test_a_copy_is_fused_on_its_own_weights():
    model, plain = pair()
    expected = plain.generate(PROMPT, **SETTINGS)
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    model.model.norm.weight.data.zero_()
    for other in copies:
        assert torch.equal(fused_generate(other, PROMPT), expected)


def test_it_may_be_fused_in_inference_mode_and_used_outside(device):
    with torch.inference_mode():
        model, plain = pair(device=device)
        expected = fused_generate(model, PROMPT.to(device))
    assert torch.equal(fused_generate(model, PROMPT.to(device)), expected)
    assert torch.equal(plain.generate(PROMPT.to(device), **SETTINGS), expected)


def test_stop_strings_are_served():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained_tokenizer("llama3"))
    model = opkiln.fuse_(tiny_model(vocab_size=len(tokenizer)))
    whole = fused_generate(model, PROMPT)
    stop = tokenizer.decode(whole[0, -5])
    settings = {"stop_strings": [stop, "e"], "tokenizer": tokenizer}
    expected = type(model).generate(model, PROMPT, **SETTINGS, **settings)
    assert torch.equal(fused_generate(model, PROMPT, **settings), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_it_may_be_fused_and_used_under_autocast(dtype):
    model = with_twin(tiny_model())[0].to(dtype)
    expected = fused_generate(opkiln.fuse_(copy.deepcopy(model)), PROMPT)
    with torch.autocast("cpu"):
        assert torch.equal(fused_generate(opkiln.fuse_(model), PROMPT), expected)


def test_a_compiled_model_is_fused():
    plain = pair()[1]
    expected = plain.generate(PROMPT, **SETTINGS)
    assert torch.equal(fused_generate(opkiln.fuse_(torch.compile(plain)), PROMPT), expected)


def test_dropout_in_training_mode_is_not_skipped():
    model = opkiln.fuse_(tiny_model(attention_dropout=0.5))
    expected = fused_generate(model, PROMPT)
    with pytest.warns(UserWarning, match="training mode"):
        model.train().generate(PROMPT, **SETTINGS)
    assert torch.equal(fused_generate(model.eval(), PROMPT), expected)


def test_safetensors_still_saves_and_loads_it(tmp_path, device):
    model, plain = pair("llama2", device)
    safetensors.torch.save_model(model, tmp_path / "saved")
    for tensor in model.state_dict().values():
        if tensor.dim() == 4:
            tensor.zero_()
    assert not model.model.layers[0].self_attn.k_proj.packed.codes.any()
    safetensors.torch.load_model(model, tmp_path / "saved")
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_threads_may_be_the_first_to_use_a_changed_model():
    model, plain = pair()
    prompts = [PROMPT + at for at in range(8)]
    expected = [model.generate(it, **SETTINGS).tolist() for it in prompts]
    for _ in range(3):
        model.load_state_dict(plain.state_dict())
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda it: model.generate(it, **SETTINGS).tolist(), prompts)
            assert list(found) == expected
