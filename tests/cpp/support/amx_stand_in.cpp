#include "amx_stand_in.h"

namespace opkiln::testing {

namespace {

template <class Args>
Status no_reference(const Args& /*args*/, Context& /*context*/) {
  return Status::error("it has no reference of its own");
}

}  // namespace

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
  op.kernel(Device::kCpu, no_reference<Args>);
  op.kernel(OPKILN_SIMD_VERSIONS(amx_linear));
}

OPKILN_OP(sdpa, ops::SdpaArgs) {
  using Args = ops::SdpaArgs;
  op.doc("opkiln::_sdpa by its AMX path, for any number of queries but zero");
  op.input(&Args::query, "query", "[B, L, QW]", kFloats, "As in that op.");
  op.input(&Args::key, "key", "[..., S, KW]", dtype_of("query"), "The same.");
  op.input(&Args::value, "value", "[..., S, VW]", dtype_of("query"), "The same.");
  op.input(&Args::mask, "mask", "[MB, MH, ML, S]", kFloats | DType::kBool, "The same.");
  for (const auto& [member, name] : {std::pair{&Args::heads, "heads"},
                                     {&Args::key_heads, "key_heads"},
                                     {&Args::head_size, "head_size"},
                                     {&Args::value_size, "value_size"},
                                     {&Args::query_start, "query_start"},
                                     {&Args::key_start, "key_start"},
                                     {&Args::value_start, "value_start"}}) {
    op.scalar(member, name, "The same.");
  }
  op.scalar(&Args::scale, "scale", "The same.");
  op.scalar(&Args::causal, "causal", "The same.");
  op.scalar(&Args::nan_if_masked, "nan_if_masked", "The same.");
  op.output(&Args::y, "y", "[B, L, heads * value_size]", dtype_of("query"), "The same.");
  op.kernel(Device::kCpu, no_reference<Args>);
  op.kernel(OPKILN_SIMD_VERSIONS(amx_sdpa));
}

}  // namespace opkiln::testing
