"""Qwen 3.5 and LFM2, whose layers keep a state of one size, against transformers."""

import copy
import json
import warnings

import gguf
import pytest
import torch
from checkpoint_support import DATA, rewrite_gguf
from model_support import (
    RECURRENT,
    cache_of,
    count_products,
    decoder_of,
    logits_after,
    tiny_model,
    with_twin,
    worst_error,
)
from safetensors.torch import load_file

import opkiln
from opkiln._cli import main
from opkiln._models.caches import Pool
from opkiln._models.decoder import Batch, Cache
from opkiln._models.families import spec_of
from opkiln._models.fused import FusedDecoder
from opkiln._ops import ops
from support import needs_cuda, needs_executorch, relative_error, run_runner

each_family = pytest.mark.parametrize("family", RECURRENT)


def remembering(family, **changes):
    """Its heads forget over 3 to 1,000 tokens. Random ones would forget at once."""
    model = tiny_model(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-7, -1, len(parameter))
    return model


@each_family
def test_logits_match_transformers_through_prefill_and_decode(family, device):
    model, twin = with_twin(remembering(family))
    decoder = FusedDecoder(spec_of(model.to(device)), 334)
    assert worst_error(decoder, twin) < 3e-3
    assert worst_error(decoder, twin, prompt=1, steps=5) < 3e-3
    assert worst_error(decoder_of(model.bfloat16()), twin) < 16 * torch.finfo(torch.bfloat16).eps


def test_a_delta_net_with_whole_tiles_of_heads_has_one_product_for_its_inputs(device):
    model, twin = with_twin(remembering("qwen3_5", linear_num_value_heads=16))
    decoder = FusedDecoder(spec_of(model.to(device)), 334)
    assert count_products(decoder) == 3 * 4 + 1
    assert worst_error(decoder, twin, prompt=20, steps=4) < 3e-3


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_published_head_size_on_cuda(dtype):
    """Only that one takes a prompt on the tensor cores."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 16}
    model, twin = with_twin(remembering("qwen3_5", **sizes))
    assert worst_error(decoder_of(model.to("cuda", dtype)), twin) < 16 * torch.finfo(dtype).eps


@needs_executorch
@each_family
def test_an_exported_program_matches_transformers(family, tmp_path):
    unlike_its_neighbour = "w3" if family == "lfm2" else "in_proj_a"
    model, twin = with_twin(remembering(family), rules={unlike_its_neighbour: None})
    opkiln.LanguageModel(model, context=700).export(path := tmp_path / "model.pte")
    assert worst_error(decoder_of(path), twin) < 3e-3
    prompt = torch.randint(203, (600,)).tolist()
    flags = ("--tokens", ",".join(map(str, prompt)), "-n", 65, "--ignore-stop", "--json")
    tokens = json.loads(run_runner(path, *flags).stdout)["tokens"]
    logits = twin(torch.tensor([prompt + tokens[:-1]])).logits[0, -65:]
    assert (logits.amax(1) - logits[range(65), tokens]).max() < 0.02


@each_family
def test_sequences_take_a_step_together_and_reuse_their_prefixes(family, device):
    model, twin = with_twin(remembering(family))
    pool = Pool(FusedDecoder(spec_of(model.to(device)), 334))
    texts = [torch.randint(203, (n,)).tolist() for n in (90, 1, 37)]
    sequences = [pool.open(text) for text in texts]
    for sequence, text in zip(sequences, texts, strict=True):
        logits_after(pool, sequence, text)
        text.append(3)
    together = pool.step([pool.feed(*it) for it in zip(sequences, texts, strict=True)])
    texts.append(texts[0][:86] + [1] * 20)
    later = pool.open(texts[-1])
    assert later.cached_tokens >= 80
    for found, text in zip([*together, *logits_after(pool, later, texts[-1])], texts, strict=True):
        assert relative_error(found, twin(torch.tensor([text])).logits[0, -1]) < 3e-3


@each_family
def test_generate_after_fuse_hands_back_a_cache_that_goes_on(family, device):
    model, twin = with_twin(remembering(family))
    plain, prompt = copy.deepcopy(model.to(device)), torch.randint(3, 203, (1, 21)).to(device)
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opkiln")
        found = opkiln.fuse_(model).generate(prompt, return_dict_in_generate=True, **settings)
    assert torch.equal(found.sequences, plain.generate(prompt, **settings))
    name = "cache" if "cache" in found else "past_key_values"
    assert found[name].get_seq_length() == 26
    text = torch.cat([found.sequences, prompt[:, :3]], dim=1)
    logits = model(text[:, 26:], **{name: found[name]}).logits
    assert relative_error(logits, twin(text.cpu()).logits[:, 26:]) < 3e-3

    for it in (*model.modules(), *plain.modules()):
        if isinstance(it, torch.nn.Conv1d):
            it.weight.data.neg_()
    assert torch.equal(model.generate(prompt, **settings), plain.generate(prompt, **settings))


@each_family
def test_generate_after_fuse_serves_a_padded_batch(family):
    model, _ = with_twin(remembering(family, **{"conv_bias": False} if family == "lfm2" else {}))
    prompts, mask = torch.randint(3, 203, (2, 20)), torch.ones(2, 20, dtype=torch.int64)
    mask[0, :5] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "eos_token_id": None, "pad_token_id": 0}
    expected = model.generate(prompts, **settings)
    found = opkiln.fuse_(model).generate(prompts, **settings)
    assert torch.equal(found.sequences, expected.sequences)
    ours, theirs = (cache_of(it).layers[2].conv_states[0][..., 1:] for it in (found, expected))
    assert relative_error(ours, theirs) < 3e-3


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen3_5", {"linear_key_head_dim": 24}, "head size, 24, is no multiple of 16"),
        ("qwen3_5", {"hidden_act": "gelu_pytorch_tanh"}, "activation is gelu_pytorch_tanh"),
        ("lfm2", {"conv_L_cache": 9}, "convolution spans 9 tokens"),
    ],
)
def test_a_form_with_no_kernel_says_why(family, changes, reason):
    with pytest.warns(UserWarning, match=reason):
        opkiln.fuse_(tiny_model(family, **changes))


def test_a_cut_at_a_chunk_changes_no_bit():
    qkv, gate, steps = torch.randn(70, 96), torch.randn(70, 64), torch.randn(70, 4)
    settings = (1, torch.rand(2) / 9, torch.randn(2), torch.randn(32), 1e-6)

    def run(*cuts):
        state = torch.full((1, 2, 16, 32), torch.nan)
        pieces = zip((0, *cuts), *(it.tensor_split(cuts) for it in (qkv, gate, steps)), strict=True)
        parts = [ops._gated_delta(*it, torch.tensor([at]), state, *settings) for at, *it in pieces]
        return torch.cat(parts)

    assert torch.equal(run(), run(16, 64))
    assert relative_error(run(*range(1, 70)), run()) < 1e-5


def as_an_older_file(tensors):
    """Its pairs of projections are apart, and a last block predicts later tokens."""
    for joined, first, second, rows in [
        ("attn_qkv_gate", "attn_qkv", "attn_gate", 96),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6),
    ]:
        data, kind = tensors.pop(f"blk.0.{joined}.weight")
        tensors[f"blk.0.{first}.weight"] = (data[:-rows], kind)
        tensors[f"blk.0.{second}.weight"] = (data[-rows:], kind)
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]


OLDER_KEYS = {"block_count": 3, "nextn_predict_layers": 1}
OLDER_KEYS["attention.recurrent_layers"] = [True, False, False]


@each_family
def test_filters_in_16_bits_leave_the_activations_in_float32(family, tmp_path):
    tiny_model(family).bfloat16().save_pretrained(source := tmp_path / "float")
    assert opkiln.load_model(source).dtype == torch.bfloat16
    assert main(["quantize", str(source), "-o", str(tmp_path / "small")]) == 0
    assert opkiln.load_model(tmp_path / "small").dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "keys", "change"),
    [
        ("lfm2", {}, len),
        ("qwen35", {}, len),
        ("qwen35", OLDER_KEYS, as_an_older_file),
    ],
)
def test_a_gguf_runs_fused_with_the_logits_of_llama_cpp(name, keys, change, tmp_path):
    source, keys = DATA / "converted" / f"{name}.gguf", {f"{name}.{k}": keys[k] for k in keys}
    model = opkiln.load_model(rewrite_gguf(source, tmp_path / "a.gguf", keys, change))
    record, decoder = load_file(f"{source}.expected"), FusedDecoder(spec_of(model), 24)
    logits = decoder.step(Batch.of(record["tokens"].tolist(), 0, 24), [Cache()])
    assert relative_error(logits, record["logits"]) < 0.004


def test_a_quantized_gguf_has_its_heads_in_the_same_order(tmp_path):
    def narrow(tensors):
        kind, (data, _) = gguf.GGMLQuantizationType.Q8_0, tensors["blk.0.ssm_out.weight"]
        tensors["blk.0.ssm_out.weight"] = (gguf.quantize(data.astype("float32"), kind), kind)

    source, x = DATA / "converted" / "qwen35.gguf", torch.randn(3, 96)
    exact, rounded = (
        opkiln.load_model(it, dtype=torch.float32).model.layers[0].linear_attn.out_proj
        for it in (source, rewrite_gguf(source, tmp_path / "a.gguf", change=narrow))
    )
    assert isinstance(rounded, opkiln.QuantizedLinear)
    assert relative_error(rounded(x), exact(x)) < 0.015


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ssm.group_count": 4}, "ssm.group_count, .* can't be"),
        ({"ssm.inner_size": 64}, "inner_size is 64"),
        ({"nextn_predict_layers": 2}, "nextn_predict_layers is 2"),
        ({"full_attention_interval": 0}, "full_attention_interval must be"),
        ({"ssm.time_step_rank": 2**30, "ssm.state_size": 1, "ssm.inner_size": 2**30}, "fit|small"),
    ],
)
def test_a_gguf_whose_keys_do_not_fit(keys, message, tmp_path):
    keys = {f"qwen35.{key}": value for key, value in keys.items()}
    with pytest.raises(ValueError, match=rf"a\.gguf: .*({message})"):
        opkiln.load_model(rewrite_gguf(DATA / "converted/qwen35.gguf", tmp_path / "a.gguf", keys))
