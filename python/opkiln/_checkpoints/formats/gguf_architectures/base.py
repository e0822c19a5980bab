"""What GGUF's architectures share: Llama's keys, and its names for tensors."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from opkiln._checkpoints.contents import Layer
from opkiln._checkpoints.formats.gguf_architectures.rope import rope_parameters
from opkiln._checkpoints.formats.gguf_architectures.tensors import Tensor, in_halves, zeros
from opkiln._checkpoints.formats.gguf_file import GgufTensor
from opkiln._checkpoints.settings import Settings

ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
MLP = ("ffn_gate", "ffn_up", "ffn_down")


class Keys(Settings):
    """The keys of one architecture, without its name. It notes which have been read."""

    def __init__(self, metadata: Settings, architecture: str) -> None:
        prefix = f"{architecture}."
        own = {k[len(prefix) :]: it for k, it in metadata.values.items() if k.startswith(prefix)}
        # A list with one value for all layers is that value.
        for key, it in own.items():
            own[key] = it[0] if isinstance(it, list) and len(set(it)) == 1 else it
        super().__init__(own, metadata.path)
        self.unread = set(own)

    def raw(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().raw(key, default)

    def each(self, key: str, kind: type, count: int, default: Any = None) -> list[Any]:
        """One value for each of ``count`` layers, whether the file has a list or only one."""
        values = self.raw(key)
        if not isinstance(values, list):
            return [self.get(key, kind, *([] if default is None else [default]))] * count
        if len(values) != count or any(type(it) is not kind for it in values):
            raise self.error(f"{key} must hold {count} values of type {kind.__name__}")
        return values


class Architecture:
    """A GGUF's keys and tensors as transformers has them. A subclass gives what differs.

    A key that nothing has read, or a tensor that has no name here, is refused.
    """

    name: ClassVar[str]  # The value of general.architecture.
    # transformers' model types that llama.cpp's converter gives it. A file becomes the first.
    model_types: ClassVar[tuple[str, ...]]
    # A name here is a tensor's, or a module's, which stands for its weight and its bias.
    names: ClassVar[dict[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    block_names: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }
    # The starts of keys that have no bearing on the logits.
    ignored_keys: ClassVar[tuple[str, ...]] = (
        *("vocab_size", "tensor_data_layout", "pooling_type", "attention.layer_norm_epsilon"),
        *("rope.scaling.finetuned", "rope.scaling.yarn_"),
    )
    # The config's switches for biases, with the layers of a block that each covers.
    bias_switches: ClassVar[dict[str, tuple[str, ...]]] = {"attention_bias": ATTENTION}
    rotates_neighbours: ClassVar[bool] = False  # The converter reordered the queries and keys.
    may_rotate_a_part: ClassVar[bool] = False  # Of each head.

    def __init__(self, keys: Keys, tensors: dict[str, GgufTensor]) -> None:
        self.keys, self.tensors = keys, tensors
        if "token_embd.weight" not in tensors:
            raise keys.error("token_embd.weight is missing")
        self.depth = keys.get("block_count", int)
        if not 0 < self.depth <= len(tensors):
            raise keys.error(f"block_count is {self.depth}, but there are {len(tensors)} tensors")
        self.width = keys.get("embedding_length", int)
        self.heads = keys.get("attention.head_count", int)
        self.head_size = keys.get("attention.key_length", int, self.width // max(self.heads, 1))
        self.config = self.read_config()
        keys.refuse(*sorted(key for key in keys.unread if not key.startswith(self.ignored_keys)))

    def read_config(self) -> dict[str, Any]:
        keys = self.keys
        keys.choice("attention.value_length", (self.head_size,), self.head_size)
        keys.choice("attention.causal", (True,), True)
        context = keys.get("context_length", int)
        biased = {name.split(".")[-2] for name in self.tensors if name.endswith(".bias")}
        return {
            "model_type": self.model_types[0],
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": self.width,
            "intermediate_size": self.intermediate_size(),
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads(),
            "head_dim": self.head_size,
            "max_position_embeddings": context,
            "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": self.rope(),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            **self.window(context),
            **{name: not biased.isdisjoint(it) for name, it in self.bias_switches.items()},
        }

    def intermediate_size(self) -> int:
        return self.keys.get("feed_forward_length", int)

    def key_heads(self) -> int:
        return self.keys.get("attention.head_count_kv", int, self.heads)

    def window(self, context: int) -> dict[str, Any]:
        """The config's settings for sliding windows."""
        if 0 < self.keys.get("attention.sliding_window", int, 0) < context:
            self.keys.refuse("attention.sliding_window")
        return {}

    def rope(self, **options: Any) -> dict[str, Any]:
        """``options`` are those of :func:`rope_parameters`."""
        size = self.head_size
        allowed = range(2, size + 1, 2) if self.may_rotate_a_part and size > 1 else (size,)
        rotated = self.keys.choice("rope.dimension_count", allowed, size)
        part = {"partial_rotary_factor": rotated / size} if self.may_rotate_a_part else {}
        return rope_parameters(self.keys, self.tensors, rotated // 2, **options) | part

    def layers_with_bias(self) -> tuple[str, ...]:
        """Those of a block to which transformers gives one."""
        return sum((it for name, it in self.bias_switches.items() if self.config[name]), ())

    def weights(self) -> dict[str, Tensor | Layer]:
        """By transformers' names. To join or split tensors, take them from ``tensors`` first."""
        weights = {self.rename(name): self.convert(name, it) for name, it in self.tensors.items()}
        # In llama.cpp each bias is optional, and in transformers a group of layers has all or none.
        biased = tuple(f".{layer}.weight" for layer in self.layers_with_bias())
        for name, tensor in self.tensors.items():
            if name.endswith(biased):
                bias = self.rename(name).removesuffix("weight") + "bias"
                weights.setdefault(bias, zeros(tensor.path, tensor.shape[:1]))
        return weights

    def convert(self, name: str, tensor: GgufTensor) -> Tensor | Layer:
        """Undoes what the converter did to this tensor. ``name`` is the file's."""
        if self.rotates_neighbours and re.search(r"\.attn_[qk]\.", name):
            return in_halves(tensor, self.head_size)
        return tensor

    def rename(self, name: str) -> str:
        own = _translate(name, self.names, self.block_names, "blk", "model.layers")
        if own is None:
            raise self.keys.error(f"it holds {name}, a kind of tensor that opkiln can't import")
        return own

    # The rest goes the other way, for the benchmark: it gives llama.cpp a file of a model's shape.

    @classmethod
    def keys_for(cls, config: Any) -> dict[str, Any]:
        """The keys of a file with the sizes of transformers' ``config``."""
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return {
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", 0),
            "block_count": config.num_hidden_layers,
            "attention.head_count": heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": size,
            "attention.value_length": size,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }

    @classmethod
    def shapes_for(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """The file's tensors, given those of transformers' model."""
        tables = [{own: name for name, own in it.items()} for it in (cls.names, cls.block_names)]
        names = {
            own: _translate(own, tables[0], tables[1], "model.layers", "blk") for own in shapes
        }
        return {name or own: shapes[own] for own, name in names.items()}


def _translate(
    name: str, names: Mapping[str, str], block_names: Mapping[str, str], old: str, new: str
) -> str | None:
    prefix = ""
    if match := re.fullmatch(rf"{re.escape(old)}\.(\d+)\.(.*)", name):
        prefix, name, names = f"{new}.{match[1]}.", match[2], block_names
    module, _, kind = name.rpartition(".")
    if name in names:
        return prefix + names[name]
    return (
        f"{prefix}{names[module]}.{kind}"
        if kind in ("weight", "bias") and module in names
        else None
    )
