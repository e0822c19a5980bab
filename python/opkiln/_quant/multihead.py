"""Gives ``nn.MultiheadAttention`` plain linear layers, which can be quantized."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from opkiln._quant.layers import QuantizedLinear, restore_float
from opkiln._quant.rules import Policy

_INPUTS = ("q_proj", "k_proj", "v_proj")
_JOINED = ("in_proj_weight", "in_proj_bias", *(f"{name}_weight" for name in _INPUTS))


class SplitMultiheadAttention(nn.MultiheadAttention):
    """The same attention, with the layers ``q_proj``, ``k_proj``, ``v_proj`` and ``out_proj``."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
        is_batched = query.dim() == 3

        def heads(x: torch.Tensor) -> torch.Tensor:
            x = x[None] if not is_batched else x if self.batch_first else x.transpose(0, 1)
            return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

        q, k, v = heads(self.q_proj(query)), heads(self.k_proj(key)), heads(self.v_proj(value))
        mask = self._mask(attn_mask, key_padding_mask, q, k)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.transpose(2, 3) * self.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        elif is_causal and key_padding_mask is None:
            mixed = F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        y = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if not is_batched:
            return y[0], None if weights is None else weights[0]
        return y if self.batch_first else y.transpose(0, 1).contiguous(), weights

    def _mask(
        self,
        pairs: torch.Tensor | None,
        keys: torch.Tensor | None,
        q: torch.Tensor,
        k: torch.Tensor,
    ) -> torch.Tensor | None:
        """What both masks add to the scores."""
        batch, lengths = q.shape[0], (q.shape[2], k.shape[2])
        terms = []
        if pairs is not None:
            _check_shape("attn_mask", pairs, lengths, (batch * self.num_heads, *lengths))
            terms.append(pairs if pairs.dim() == 2 else pairs.unflatten(0, (batch, self.num_heads)))
        if keys is not None:
            keys = keys if keys.dim() > 1 else keys[None]
            _check_shape("key_padding_mask", keys, (batch, lengths[1]))
            terms.append(keys[:, None, None])
        for at, term in enumerate(terms):
            if term.dtype == torch.bool:
                term = torch.zeros_like(term, dtype=q.dtype).masked_fill(term, -math.inf)
            elif not term.is_floating_point():
                raise TypeError(f"a mask must be bool or floating, got {term.dtype}")
            terms[at] = term.to(q.dtype)
        return sum(terms[1:], terms[0]) if terms else None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # opkiln 0.1 left this module in float, and stored it so.
        if any(prefix + name in state_dict for name in _JOINED):
            _restore(self, _joined_parameters(self))
            return self._load_from_state_dict(state_dict, prefix, *rest)
        return super()._load_from_state_dict(state_dict, prefix, *rest)


# Pickles name the class by this path, which never moves.
SplitMultiheadAttention.__module__ = "opkiln._modules"


def _check_shape(name: str, mask: torch.Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(mask.dim() == len(it) and mask.shape == it for it in shapes):
        wanted = " or ".join(str(list(it)) for it in shapes)
        raise ValueError(f"{name} must have shape {wanted}, got {list(mask.shape)}")


@contextlib.contextmanager
def split_attention(model: nn.Module, policy: Policy) -> Iterator[None]:
    """Afterwards, a module in which no layer was quantized is as it was."""
    # transformers builds a model from its config when it loads one, and then wants the old names.
    owners = (it for it in model.modules() if hasattr(it, "save_pretrained"))
    owned = {part for owner in owners for part in owner.modules()}
    originals = {
        module: _split(module)
        for name, module in model.named_modules()
        if _can_split(module)
        and module not in owned
        and not isinstance(policy.scheme_for([name], False), str)
    }
    # These would pass nested tensors, for a fast path that needs float layers and joined weights.
    nesting = [it for it in model.modules() if getattr(it, "use_nested_tensor", False)]
    for encoder in nesting:
        vars(encoder)["use_nested_tensor"] = False
    try:
        yield
    finally:
        for module, parameters in originals.items():
            if not any(isinstance(it, QuantizedLinear) for it in module.children()):
                _restore(module, parameters)
        for encoder in nesting:
            is_float = not any(isinstance(it, QuantizedLinear) for it in encoder.modules())
            vars(encoder)["use_nested_tensor"] = is_float


def _can_split(module: Any) -> bool:
    return (
        type(module) is nn.MultiheadAttention
        and "forward" not in vars(module)
        and module.bias_k is None
        and not module.add_zero_attn
        and type(module.out_proj) is nn.modules.linear.NonDynamicallyQuantizableLinear
        and module._parameters.keys() >= set(_JOINED)
        and all(type(it) is nn.Parameter for it in module.parameters())
    )


def _split(module: Any) -> dict[str, Any]:
    """Returns the parameters that it took away."""
    taken = {name: getattr(module, name) for name in _JOINED}
    joined, bias, *separate = taken.values()
    weights = separate if joined is None else joined.chunk(3)
    for at, (name, weight) in enumerate(zip(_INPUTS, weights, strict=True)):
        layer = nn.Linear(weight.shape[1], len(weight), False, "meta").train(module.training)
        # Copies, since safetensors won't save parts of one storage.
        layer.weight = nn.Parameter(
            weight.detach().clone(), (joined if joined is not None else weight).requires_grad
        )
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().chunk(3)[at].clone(), bias.requires_grad)
        setattr(module, name, layer)
    for name in _JOINED:
        setattr(module, name, None)
    module.__class__, module.out_proj.__class__ = SplitMultiheadAttention, nn.Linear
    module._qkv_same_embed_dim = False  # Which keeps nn.TransformerEncoderLayer off its fast path.
    return taken


def _joined_parameters(module: Any) -> dict[str, Any]:
    layers = [getattr(module, name) for name in _INPUTS]
    found = {f"{name}_weight": it.weight.clone() for name, it in zip(_INPUTS, layers, strict=True)}
    if module.kdim == module.vdim == module.embed_dim:
        found = {"in_proj_weight": torch.cat([*found.values()])}
    if layers[0].bias is not None:
        found["in_proj_bias"] = torch.cat([it.bias for it in layers])
    return {name: nn.Parameter(tensor.detach()) for name, tensor in found.items()}


def _restore(module: Any, parameters: dict[str, Any]) -> None:
    for name in _INPUTS:
        delattr(module, name)
    for name, parameter in parameters.items():
        setattr(module, name, parameter)
    if isinstance(module.out_proj, QuantizedLinear):
        restore_float(module.out_proj)
    module.__class__ = nn.MultiheadAttention
    module.out_proj.__class__ = nn.modules.linear.NonDynamicallyQuantizableLinear
    module._qkv_same_embed_dim = module.in_proj_weight is not None
