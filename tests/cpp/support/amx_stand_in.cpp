#include "amx_stand_in.h"

namespace opkiln::testing {

OPKILN_OP(linear, AmxLinearArgs) {
  using Args = AmxLinearArgs;
  op.doc("opkiln::linear by its AMX path, at any size but zero");
  op.input(&Args::x, "x", "[..., in_features]", kFloats, "The activations.");
  op.input(&Args::bias, "bias", "[out_features]", kFloats, "Added to the products.");
  op.choice(&Args::activations, "activations", "float|int8", "How x is rounded.");
  quant::declare_packed_weight(op);
  op.scalar(&Args::from_float_panels, "from_float_panels", "As other ops reach AMX.")
      .defaults_to("False");
  op.output(&Args::y, "y", "[..., out_features]", dtype_of("x"), "The products.");
  op.kernel(Device::kCpu, [](const Args& /*args*/, Context& /*context*/) {
    return Status::error("it has no reference of its own");
  });
  op.kernel(OPKILN_SIMD_VERSIONS(amx_linear));
}

}  // namespace opkiln::testing
