"""Tiny models and checkpoints, for the tests of loading and saving."""

import json
import shutil

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

import opkiln
from opkiln._checkpoints.loading import open_contents
from opkiln._text.codecs import codec_of_checkpoint
from support import ROOT, relative_error

DATA = ROOT / "tests" / "data"
TOKENS = torch.tensor([[1, 7, 30, 2, 19, 7, 11, 4]])
PACKED = (opkiln.QuantizedLinear, opkiln.QuantizedEmbedding)


def tiny_model(kind="llama", **settings):
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 128}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Large enough for attention to be sharp, and with gains and biases that matter.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((0, 0.1) if parameter.dim() >= 2 else (1, 0.2)))
    return model


def tiny_tokenizer():
    """A token for each letter."""
    from tokenizers import Tokenizer, models

    letters = " \nabcdefghijklmnopqrstuvwxyz"
    vocabulary = {letter: index for index, letter in enumerate(["?", *letters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def ids_of(checkpoint, text):
    return codec_of_checkpoint(open_contents(checkpoint)).encode_raw(text)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def weights_of(model):
    return {name: m.packed.weight() for name, m in model.named_modules() if isinstance(m, PACKED)}


def assert_matches_record(model, path, tolerance=1e-5):
    """The record holds the logits, and each weight times two fixed vectors."""
    expected, weights = load_file(path), weights_of(model)
    assert relative_error(logits(model), expected.pop("logits")) < tolerance
    assert expected.keys() | {"lm_head"} == weights.keys() | {"lm_head"}
    for layer, products in expected.items():
        w = weights[layer].dequantize().cpu().double()
        probes = torch.arange(2 * w.shape[1], dtype=torch.float64).square().cos().view(-1, 2)
        assert relative_error(w @ probes, products) < 2e-7


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in {*model.parameters(), *model.buffers()})


def copy_of(name, tmp_path):
    return shutil.copytree(DATA / "checkpoints" / name, tmp_path / name)


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def rewrite_gguf(source, path, settings=None, change=lambda tensors: None, **options):
    """A file with other metadata, or with a change to its dict of (data, type)."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()} | (settings or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **options)
    for key, value in values.items():
        kind = fields[key].types[0] if key in fields else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    change(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
