"""Fast custom kernels for PyTorch and ExecuTorch. Importing this registers ``torch.ops.opkiln``."""

from opkiln import _integrations, passes, testing, vision
from opkiln._checkpoints.loading import load_model
from opkiln._checkpoints.saving import save_model
from opkiln._executorch.export import export
from opkiln._executorch.program import Program, load_program
from opkiln._kit import load, load_library
from opkiln._ops.elementwise import erfinv
from opkiln._quant.aqlm import AqlmLinear, aqlm_linear, swap_aqlm_
from opkiln._quant.functional import embedding, int4mv, linear
from opkiln._quant.layers import QuantizedEmbedding, QuantizedLinear
from opkiln._quant.model import LayerReport, Report, quantize_
from opkiln._quant.parallel import tensor_parallel_
from opkiln._quant.weight import PackedWeight, pack_weight, quantize_weight
from opkiln._version import __version__

__all__ = [
    "AqlmLinear",
    "LayerReport",
    "PackedWeight",
    "Program",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "Report",
    "__version__",
    "aqlm_linear",
    "embedding",
    "erfinv",
    "export",
    "int4mv",
    "linear",
    "load",
    "load_library",
    "load_model",
    "load_program",
    "pack_weight",
    "passes",
    "quantize_",
    "quantize_weight",
    "save_model",
    "swap_aqlm_",
    "tensor_parallel_",
    "testing",
    "vision",
]

# TransformersConfig and TorchaoConfig, which import their libraries.
__getattr__ = _integrations.find_config
_integrations.register_with_transformers()
