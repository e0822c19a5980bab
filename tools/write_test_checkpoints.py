"""Has each format's own package write a tiny Llama into tests/data/checkpoints.

    python tools/write_test_checkpoints.py PACKAGE...

Beside each checkpoint goes what that package makes of it in float32: the logits, and each
dequantized weight times two fixed vectors. opkiln takes no part. The packages conflict and are slow
to import, so the tests read these files instead; `written_by` in each records the version.
"""

import copy
import importlib.metadata
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

DATA = Path(__file__).resolve().parents[1] / "tests" / "data" / "checkpoints"
TOKENS = torch.tensor([[1, 7, 30, 2, 19, 7, 11, 4]])
Weights = dict[str, torch.Tensor]


def tiny_llama(**settings: Any) -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "attention_bias": True}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | settings))
    for parameter in model.parameters():
        nn.init.normal_(parameter, *((0, 0.1) if parameter.dim() == 2 else (1, 0.2)))
        parameter.data = parameter.data.half()  # Casting the model would round RoPE's frequencies.
    return model.eval().requires_grad_(False)


def projections(model: Any) -> list[tuple[str, Any]]:
    return [(name, layer) for name, layer in model.named_modules() if name.endswith("_proj")]


def fresh(name: str) -> Path:
    shutil.rmtree(DATA / name, ignore_errors=True)
    (DATA / name).mkdir(parents=True)
    return DATA / name


def record(folder: Path, package: str, weights: Weights, logits: torch.Tensor) -> None:
    expected = {"logits": logits.float()}
    for name, w in weights.items():
        probes = torch.arange(2 * w.shape[1], dtype=torch.float64).square().cos().view(-1, 2)
        expected[name] = (w.double() @ probes).float()
    version = f"{package} {importlib.metadata.version(package)}"
    save_file(expected, folder.with_suffix(".expected"), {"written_by": version})
    (folder / "generation_config.json").unlink(missing_ok=True)


def save(model: Any, folder: Path, quantization: dict[str, Any] | None) -> None:
    config = model.config.to_dict() | {"dtype": "float16"}
    if quantization is not None:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def dense_logits(weights: Weights) -> torch.Tensor:
    """For packages whose layers run only in 16 bits."""
    model = tiny_llama().float()
    for name, w in weights.items():
        model.get_submodule(name).weight.data = w
    return model(TOKENS).logits


def grid(
    layer: Any, bits: int, group_size: int, symmetric: bool, act_order: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rounds the weight, as calibration would have, and gives its scales, zeros and g_idx."""
    rows, columns = layer.weight.shape
    size = columns if group_size == -1 else group_size
    g_idx = (torch.randperm(columns) if act_order else torch.arange(columns)) // size
    scales = (torch.rand(rows, columns // size) * 0.3 + 0.3).half() / 2**bits
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros = torch.randint(2**bits, scales.shape)
        zeros[1::5] = 0
    codes = (layer.weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 2**bits - 1)
    layer.weight.data = (codes - zeros[:, g_idx]).float() * scales[:, g_idx]
    return scales, zeros, g_idx.int()


def gptqmodel() -> None:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    mixed = {
        rf"+:.*\.{name}_proj": {"bits": bits} for name, bits in zip("qkv", (2, 3, 8), strict=True)
    }
    for name, settings in {
        "gptq_v1_mixed": {"format": "gptq", "sym": False, "dynamic": mixed},
        "gptq_v2_mixed": {"format": "gptq_v2", "sym": False, "dynamic": mixed},
        "gptq_act_order": {"format": "gptq", "sym": True, "desc_act": True},
    }.items():
        config = QuantizeConfig(
            bits=4, group_size=32, **{"desc_act": False, "offload_to_disk": False} | settings
        )
        model, saved = tiny_llama(), tiny_llama()
        for path, layer in projections(model):
            bits = config.dynamic_get(path, "bits", 4)
            sizes = (layer.in_features, layer.out_features, layer.bias is not None)
            packed = TorchLinear(bits, 32, config.sym, config.desc_act, *sizes)
            packed.pack_original(layer, *grid(layer, bits, 32, config.sym, config.desc_act))
            stored = copy.deepcopy(packed)
            if settings["format"] == "gptq":
                convert_gptq_v2_to_v1_format_module(stored, config)
            saved.set_submodule(path, stored)
            packed.post_init()
            model.set_submodule(path, packed.eval())
        save(saved, fresh(name), config.to_dict())
        config.save_pretrained(DATA / name)
        weights = {path: layer.dequantize_weight().T for path, layer in projections(model.float())}
        record(DATA / name, "gptqmodel", weights, model(TOKENS).logits)


def import_alone(module: str) -> Any:
    """Without its parents' __init__, which need an older transformers."""
    top, *middle, _ = module.split(".")
    spec: Any = importlib.util.find_spec(top)
    for depth in range(len(middle) + 1):
        parent = types.ModuleType(".".join([top, *middle[:depth]]))
        parent.__path__ = [str(Path(spec.origin).parent.joinpath(*middle[:depth]))]
        sys.modules[parent.__name__] = parent
    return importlib.import_module(module)


def auto_gptq() -> None:
    quant_linear = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear
    model = tiny_llama()
    for path, layer in projections(model):
        packed = quant_linear(4, -1, layer.in_features, layer.out_features, True)
        packed.pack(layer, *grid(layer, 4, -1, symmetric=False))
        model.set_submodule(path, packed)
    save(model, folder := fresh("auto_gptq_per_row"), None)
    settings = {"bits": 4, "group_size": -1, "desc_act": False, "sym": False}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    weights = {}
    for path, layer in projections(model.float()):
        bias, layer.bias = layer.bias, None
        weights[path] = layer(torch.eye(layer.infeatures)).T
        layer.bias = bias
    record(folder, "auto-gptq", weights, model(TOKENS).logits)


def autoawq() -> None:
    gemm = import_alone("awq.modules.linear.gemm")
    model = tiny_llama()
    weights = {}
    for path, layer in projections(model):
        scales, zeros, _ = grid(layer, 4, 32, symmetric=False)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T, zeros.T)
        model.set_submodule(path, packed)
        stored = (packed.qweight, packed.qzeros, packed.scales.float())
        weights[path] = gemm.dequantize_gemm(*stored, 4, 32).T
    settings = {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    save(model, folder := fresh("awq"), {"quant_method": "awq"} | settings)
    record(folder, "autoawq", weights, dense_logits(weights))


def compressed_tensors() -> None:
    """Run it with 0.12 as well, which has act-order and the earlier packing."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library

    is_old = importlib.metadata.version("compressed-tensors").startswith("0.12")
    grouped = {"strategy": "group", "group_size": 32}
    schemes = {
        "re:.*q_proj": grouped | {"num_bits": 3, "symmetric": is_old},
        "re:.*k_proj": {"num_bits": 8, "strategy": "channel"},
        "re:.*v_proj": grouped | {"num_bits": 5},
        "Linear": grouped | {"num_bits": 4, "actorder": "group" if is_old else None},
    }
    groups = {
        f"group_{index}": {"targets": [target], "weights": weights}
        for index, (target, weights) in enumerate(schemes.items())
    }
    model = tiny_llama()
    config = library.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for _, layer in projections(model):
        scheme = layer.quantization_scheme.weights
        form = (scheme.num_bits, scheme.group_size or -1, scheme.symmetric)
        scales, zeros, g_idx = grid(layer, *form, scheme.actorder is not None)
        layer.weight_scale.data = scales
        layer.weight_zero_point.data = (zeros - 2 ** (scheme.num_bits - 1)).to(torch.int8)
        if scheme.actorder is not None:
            layer.weight_g_idx.data = g_idx
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    save(model, folder := fresh("compressed_tensors" + "_0_12" * is_old), None)
    compressor.update_config(folder)
    compressor.decompress_model(model.float())
    weights = {path: layer.weight.data for path, layer in projections(model)}
    record(folder, "compressed-tensors", weights, dense_logits(weights))


def compressed_tensors_fp4() -> None:
    """The package decompresses to bfloat16, so its dequantize is called for float32."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny_llama()
    groups = {"MXFP4A16": ["re:.*(o|down)_proj"], "NVFP4A16": ["Linear"]}
    config = library.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for _, layer in projections(model):
        scheme, w, factor = layer.quantization_scheme.weights, layer.weight.float(), None
        if scheme.group_size == 16:
            layer.weight_global_scale.data = factor = generate_gparam(*w.aminmax())
        ends = w.unflatten(1, (-1, scheme.group_size)).aminmax(dim=2)
        layer.weight_scale.data = calculate_qparams(*ends, scheme, factor)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(model, folder := fresh("compressed_tensors_fp4"), None)
    compressor.update_config(folder)
    weights = {}
    for path, layer in projections(model):
        shape, scales = (layer.out_features, layer.in_features), layer.weight_scale
        weights[path] = dequantize(
            unpack_fp4_from_uint8(layer.weight_packed, *shape, torch.float32),
            (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float(),
            args=layer.quantization_scheme.weights,
            global_scale=getattr(layer, "weight_global_scale", None),
        )
    record(folder, "compressed-tensors", weights, dense_logits(weights))


def modelopt() -> None:
    """Its export needs a GPU, so its packer's tensors are saved here under the export's names."""
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model, weights = tiny_llama(), {}
    for path, layer in projections(model):
        packed, scales, factor = NVFP4QTensor.quantize(layer.weight.float(), 16)
        weights[path] = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        del layer.weight
        tensors = (packed._quantized_data, scales, factor)
        for name, tensor in zip(("", "_scale", "_scale_2"), tensors, strict=True):
            layer.register_buffer(f"weight{name}", tensor)
    scheme = {"quant_algo": "W4A16_NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    save(
        model, folder := fresh("modelopt"), convert_hf_quant_config_format({"quantization": scheme})
    )
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    record(folder, "nvidia-modelopt", weights, dense_logits(weights))


def bitsandbytes() -> None:
    from bitsandbytes.functional import dequantize_4bit

    for kind, nested, storage in (("nf4", True, "uint8"), ("fp4", False, "float16")):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=kind,
            bnb_4bit_use_double_quant=nested,
            bnb_4bit_quant_storage=storage,
        )
        with tempfile.TemporaryDirectory() as source:
            tiny_llama().save_pretrained(source)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                source, quantization_config=config, device_map="cpu"
            )
        model.save_pretrained(folder := fresh(f"bitsandbytes_{kind}"))
        weights = {}
        for path, layer in projections(model):
            layer.weight.quant_state.dtype = torch.float32
            weights[path] = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        record(folder, "bitsandbytes", weights, dense_logits(weights))


def mlx_lm() -> None:
    widths = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "up_proj": 6, "embed_tokens": 8}
    _write_mlx("mlx", "affine", {name: {"bits": n, "group_size": 64} for name, n in widths.items()})


def mlx_lm_fp4() -> None:
    nvfp4 = {"bits": 4, "group_size": 16, "mode": "nvfp4"}
    _write_mlx("mlx_fp4", "mxfp4", {"q_proj": nvfp4, "down_proj": nvfp4})


def _write_mlx(name: str, mode: str, exceptions: dict[str, Any]) -> None:
    import mlx.core as mx
    from mlx_lm import utils

    def scheme(path: str, _layer: Any) -> Any:
        return exceptions.get(path.rpartition(".")[2], True)

    with tempfile.TemporaryDirectory() as source:
        tiny_llama(tie_word_embeddings=True).save_pretrained(source)
        model, config = utils.load_model(Path(source))
    model, config = utils.quantize_model(model, config, 32, 4, mode, quant_predicate=scheme)
    utils.save_model(folder := fresh(name), model)
    utils.save_config(config, folder / "config.json")
    model.set_dtype(mx.float32)

    def dequantized() -> Iterator[tuple[str, torch.Tensor]]:
        for path, m in model.named_modules():
            if "scales" in m:
                w = mx.dequantize(
                    m.weight,
                    m.scales,
                    m.get("biases"),
                    m.group_size,
                    m.bits,
                    m.mode,
                    dtype=mx.float32,
                )
                yield path, torch.from_numpy(np.array(w))

    logits = torch.from_numpy(np.array(model(mx.array(TOKENS.numpy()))))
    record(folder, "mlx-lm", dict(dequantized()), logits)


if __name__ == "__main__":
    writers = (
        gptqmodel,
        auto_gptq,
        autoawq,
        compressed_tensors,
        compressed_tensors_fp4,
        modelopt,
        bitsandbytes,
        mlx_lm,
        mlx_lm_fp4,
    )
    by_name = {writer.__name__: writer for writer in writers}
    if not sys.argv[1:] or not by_name.keys() >= set(sys.argv[1:]):
        sys.exit(f"usage: {sys.argv[0]} {{{','.join(by_name)}}}...")
    for name in sys.argv[1:]:
        with torch.no_grad():
            by_name[name]()
