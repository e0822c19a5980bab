"""The public names of ``opkiln``, one a line."""

from opkiln._checkpoints.loading import load_model as load_model
from opkiln._checkpoints.saving import save_model as save_model
from opkiln._executorch.export import export as export
from opkiln._executorch.program import Program as Program
from opkiln._executorch.program import load_program as load_program
from opkiln._integrations.fused_generate import fuse_ as fuse_
from opkiln._kit.build import load as load
from opkiln._kit.libraries import load_library as load_library
from opkiln._ops.elementwise import erfinv as erfinv
from opkiln._quant.aqlm import AqlmLinear as AqlmLinear
from opkiln._quant.aqlm import aqlm_linear as aqlm_linear
from opkiln._quant.aqlm import swap_aqlm_ as swap_aqlm_
from opkiln._quant.functional import embedding as embedding
from opkiln._quant.functional import int4mv as int4mv
from opkiln._quant.functional import linear as linear
from opkiln._quant.layers import QuantizedEmbedding as QuantizedEmbedding
from opkiln._quant.layers import QuantizedLinear as QuantizedLinear
from opkiln._quant.model import LayerReport as LayerReport
from opkiln._quant.model import Report as Report
from opkiln._quant.parallel import tensor_parallel_ as tensor_parallel_
from opkiln._quant.weight import PackedWeight as PackedWeight
from opkiln._quant.weight import pack_weight as pack_weight
from opkiln._quant.weight import quantize_weight as quantize_weight
from opkiln._quantizing import quantize_ as quantize_
from opkiln._text.generation import Generation as Generation
from opkiln._text.language_model import LanguageModel as LanguageModel
