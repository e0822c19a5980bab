"""Two additions to transformers' ``PreTrainedModel``, for models that hold quantized layers.

They are on the class because a layer doesn't know its model: it may have been quantized as part
of a submodule, by torchao or by hand. A model with no such layer behaves as before.
"""

import functools
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from opkiln._integrations import for_transformers
from opkiln._quant.aqlm import AqlmLinear
from opkiln._quant.layers import WeightStore
from opkiln._quant.resize import resizing


class _QuantizerAttribute:
    """``model.hf_quantizer``. Without it, ``save_pretrained`` writes what nothing opens."""

    def __get__(self, model: Any, _kind: Any = None) -> Any:
        kinds = set() if model is None else set(map(type, model.modules()))
        given = model is not None and "hf_quantizer" in vars(model)
        if WeightStore in kinds or (AqlmLinear in kinds and not given):
            return for_transformers.make_quantizer()
        if not given:
            raise AttributeError("hf_quantizer")
        return vars(model)["hf_quantizer"]

    def __set__(self, model: Any, quantizer: Any) -> None:
        vars(model)["hf_quantizer"] = quantizer

    def __delete__(self, model: Any) -> None:
        vars(model).pop("hf_quantizer", None)


_resize = PreTrainedModel.resize_token_embeddings


@functools.wraps(_resize)
def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    with resizing(model, [model.get_input_embeddings(), model.get_output_embeddings()]):
        return _resize(model, *args, **kwargs)


PreTrainedModel.hf_quantizer = _QuantizerAttribute()
PreTrainedModel.resize_token_embeddings = _resize_token_embeddings
