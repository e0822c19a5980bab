"""The model file of each engine. The peers' are slow to make, so they are kept in a cache."""

import contextlib
import dataclasses
import gc
import hashlib
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import user_cache
from opkiln._base.progress import working_on
from opkiln._base.shapes import SHAPES
from opkiln._bench.random_gguf import GgufShape
from opkiln._checkpoints.loading import build_model, open_contents
from opkiln._executorch.export import quiet_dependencies
from opkiln._models import shapes
from opkiln._models.build import build_decoder
from opkiln._quant.expert_linear import QuantizedExpertLinear
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear
from opkiln._quant.rules import Policy
from opkiln._text.export import export_text_model
from opkiln._text.model import TextModel
from opkiln._text.penalties import Penalties

GGUF_TYPES = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}

_SAMPLE_ROWS = 64
_KEY_BLOCK = 16  # A cache holds a multiple of this many tokens.
_LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
_CHECKPOINT_NAMES = {
    "attn_q": "attention.wq",
    "attn_k": "attention.wk",
    "attn_v": "attention.wv",
    "attn_output": "attention.wo",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """What ExecuTorch needs to build a Llama of the same size."""

    vocab_size: int
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    is_tied: bool

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """By their names in a GGUF file."""
        queries, keys = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        inputs = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        inputs |= {"ffn_gate": self.hidden_dim, "ffn_up": self.hidden_dim}
        layer = {name: (rows, self.dim) for name, rows in inputs.items()}
        return layer | {"attn_output": (self.dim, queries), "ffn_down": (self.dim, self.hidden_dim)}

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Those that a decode step reads."""
        layer = self.layer_matrices()
        layers = {f"blk.{i}.{name}": it for i in range(self.n_layers) for name, it in layer.items()}
        return layers | {"token_embd" if self.is_tied else "output": (self.vocab_size, self.dim)}


@dataclasses.dataclass(frozen=True)
class OwnProgram:
    path: Path
    vocabulary_size: int
    weight_bytes_read: int  # By one decode step.
    cache_bytes_per_token: int
    shape: Shape | None  # None outside the Llama family.
    gguf_shape: GgufShape | None
    is_fused: bool


def _is_named(source: str) -> bool:
    return source in SHAPES and not Path(source).exists()


def open_config(source: str, scheme: dict[str, Any]) -> Any:
    """A checkpoint is opened whole, since an adapter can change its config."""
    return shapes.named_config(source) if _is_named(source) else open_model(source, scheme).config


def open_model(source: str, scheme: dict[str, Any], device: str = "cpu") -> Any:
    """The output layer gets the others' width, as in the peers. A quantized model is kept.

    Random weights are made on ``device``, and a checkpoint's stay on the CPU.
    """
    if _is_named(source):
        return shapes.random_model(shapes.named_config(source), **scheme, device=device)
    contents = open_contents(source, scheme.get("activations"), text_only=True)
    policy = None if contents.layers else Policy.of(**scheme, rules={"*": {}})
    return build_model(contents, torch.float32, policy)[0]


def own_program(source: str, scheme: dict[str, Any], context: int, path: Path) -> OwnProgram:
    model = open_model(source, scheme)
    decoder = build_decoder(model, context)
    with working_on("Exporting"):
        export_text_model(TextModel(source, decoder, None, [], [], Penalties()), path, context)
    capacity = -(-context // _KEY_BLOCK) * _KEY_BLOCK
    return OwnProgram(
        path,
        decoder.vocabulary_size,
        _bytes_read(model),
        sum(tensor.nbytes for tensor in decoder.empty_state(capacity)) // capacity,
        _shape_of(model) if model.config.model_type in _LLAMAS else None,
        GgufShape.of(model.config),
        decoder.why_not_fused is None,
    )


def gguf_file(shape: GgufShape, type_name: str) -> Path:
    def write(folder: Path) -> None:
        shape.write(folder / "model.gguf", type_name)

    return _cached("llama.cpp", [dataclasses.asdict(shape), type_name], write) / "model.gguf"


def xnnpack_program(shape: Shape, group_size: int, context: int) -> Path:
    """ExecuTorch's own Llama recipe, with its fused attention, on random weights."""
    sizes = dataclasses.asdict(shape)
    del sizes["is_tied"]  # It ties weights only with kernels that x86 lacks.

    def write(folder: Path) -> None:
        with quiet_dependencies():
            from executorch.examples.models.llama.export_llama_lib import export_llama
            from executorch.extension.llm.export.config.llm_config import LlmConfig

            (folder / "params.json").write_text(json.dumps(sizes))
            torch.save(_random_checkpoint(shape), checkpoint := folder / "weights.pth")
            config = LlmConfig()
            config.base.params = str(folder / "params.json")
            config.base.checkpoint = str(checkpoint)
            config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
            config.quantization.qmode = "8da4w"
            config.quantization.group_size = group_size
            config.quantization.embedding_quantize = f"4,{group_size}"
            config.quantization.use_hqq = False
            config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
            config.export.max_seq_length = config.export.max_context_length = context
            config.export.output_name = str(folder / "model.pte")
            with contextlib.redirect_stdout(sys.stderr), torch.no_grad(), _rare_collections():
                export_llama(config)
            checkpoint.unlink()

    version = importlib.metadata.version("executorch")
    return _cached("xnnpack", [version, sizes, group_size, context], write) / "model.pte"


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """That export takes minutes, and a quarter of them would go to the garbage collector."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _random_checkpoint(shape: Shape) -> dict[str, torch.Tensor]:
    """In bfloat16, as Llama's are. No two matrices are equal, or they would be stored once."""
    random = torch.Generator().manual_seed(0)

    def matrix(rows: int, columns: int) -> torch.Tensor:
        sample = torch.randn(_SAMPLE_ROWS, columns, generator=random) / columns**0.5
        return sample.bfloat16()[torch.randint(_SAMPLE_ROWS, (rows,), generator=random)]

    embedding, gains = matrix(shape.vocab_size, shape.dim), torch.ones(shape.dim).bfloat16()
    weights = {"tok_embeddings": embedding, "output": embedding, "norm": gains}
    for layer in range(shape.n_layers):
        weights |= {f"layers.{layer}.{name}_norm": gains for name in ("attention", "ffn")}
        for name, size in shape.layer_matrices().items():
            weights[f"layers.{layer}.{_CHECKPOINT_NAMES[name]}"] = matrix(*size)
    return {f"{name}.weight": weight for name, weight in weights.items()}


def _cache_folder() -> Path:
    return user_cache() / "bench"


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Beside the peers' files, since the file system affects how a mapped file reads."""
    _cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=_cache_folder())


def _cached(engine: str, key: list[Any], write: Callable[[Path], None]) -> Path:
    """A folder that appears only once ``write`` has filled it."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    folder = _cache_folder() / f"{engine}-{digest[:16]}"
    if folder.is_dir():
        return folder
    print(f"making the model for {engine} once, in {folder}", file=sys.stderr)
    with scratch_folder() as scratch, working_on(engine):
        partial = Path(scratch) / "partial"
        partial.mkdir()
        write(partial)
        if not folder.is_dir():  # Another run may have made it meanwhile.
            partial.rename(folder)
    return folder


def _bytes_read(model: Any) -> int:
    """An embedding gives only one row, so it counts only as the output layer."""
    total = 0
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            total += layer.packed.weight().nbytes
        elif isinstance(layer, QuantizedExpertLinear):
            total += layer.weight_of(0).nbytes * model.config.num_experts_per_tok
        elif not isinstance(layer, QuantizedEmbedding | torch.nn.Embedding):
            total += sum(weight.nbytes for weight in layer.parameters(recurse=False))
    return total


def _shape_of(model: Any) -> Shape:
    config = model.config
    return Shape(
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        model.model.layers[0].self_attn.head_dim,
        config.tie_word_embeddings,
    )
