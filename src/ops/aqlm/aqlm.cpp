#include "ops/aqlm/aqlm.h"

#include <cinttypes>

namespace opkiln::ops {
namespace {

template <class Args>
Status check_weight(const Args& args, Context& /*context*/) {
  const int64_t books = args.codebooks.size(0);
  const int64_t entries = args.codebooks.size(1);
  const int64_t out_group = args.codebooks.size(2);
  const int64_t in_group = args.codebooks.size(3);
  OPKILN_REQUIRE(books >= 1 && books <= AqlmWeight::kMaxCodebooks,
                 "codebooks must hold 1 to %d codebooks, got %" PRId64, AqlmWeight::kMaxCodebooks,
                 books);
  OPKILN_REQUIRE(
      entries >= 1 && entries <= AqlmWeight::kMaxEntries && (entries & (entries - 1)) == 0,
      "codebooks must each have a power of two of entries, at most %d, got %" PRId64,
      AqlmWeight::kMaxEntries, entries);
  OPKILN_REQUIRE(entries <= 256 || args.codes.dtype == DType::kInt16,
                 "codes must be int16 for codebooks of %" PRId64 " entries, got %s", entries,
                 name_of(args.codes.dtype));
  OPKILN_REQUIRE(
      std::min(out_group, in_group) >= 1 && std::max(out_group, in_group) <= AqlmWeight::kMaxGroup,
      "codebooks must have group sizes from 1 to %d, got %" PRId64 " and %" PRId64,
      AqlmWeight::kMaxGroup, out_group, in_group);
  OPKILN_REQUIRE(args.codes.size(0) <= AqlmWeight::kMaxFeatures / out_group &&
                     args.codes.size(1) <= AqlmWeight::kMaxFeatures / in_group,
                 "codes and codebooks can describe at most %d rows and columns",
                 AqlmWeight::kMaxFeatures);
  return Status::success();
}

// y = x w + bias, where weight_at(input, output) gives w.
template <class WeightAt>
Status multiply(const TensorView& x, const WeightAt& weight_at,
                const std::optional<TensorView>& bias, const TensorView& y, Context& context) {
  if (y.numel() == 0) return Status::success();
  const int64_t inputs = x.size(-1);
  const int64_t outputs = y.size(-1);
  float* buffers = nullptr;
  OPKILN_TRY(context.scratch(buffers, context.threads() * inputs));
  context.parallel_for(outputs, [&](int64_t output, int worker) {
    float* w = buffers + worker * inputs;
    for (int input = 0; input < inputs; ++input) {
      w[input] = weight_at(input, static_cast<int>(output));
    }
    for (int64_t token = 0; token < y.rows(); ++token) {
      double sum = bias ? load_float(bias->data, bias->dtype, output) : 0;
      for (int64_t input = 0; input < inputs; ++input) {
        sum += static_cast<double>(w[input]) * load_float(x.data, x.dtype, token * inputs + input);
      }
      store_float(y.data, y.dtype, token * outputs + output, static_cast<float>(sum));
    }
  });
  return Status::success();
}

Status linear_reference(const AqlmLinearArgs& args, Context& context) {
  const AqlmWeight weight(args);
  const auto weight_at = [&](int k, int n) { return weight.value(n, k); };
  return multiply(args.input, weight_at, args.bias, args.output, context);
}

Status backward_reference(const AqlmBackwardArgs& args, Context& context) {
  const AqlmWeight weight(args);
  const auto weight_at = [&](int n, int k) { return weight.value(n, k); };
  return multiply(args.grad_output, weight_at, std::nullopt, args.grad_input, context);
}

// Sizes are named after the tensor that sets them, so that a mismatch names both sides.
struct Shapes {
  const char* input;
  const char* codes;
  const char* codebooks;
  const char* bias;
  const char* output;
};

constexpr Shapes kAnyScheme{
    "[..., codes_columns * codebooks_width]", "[codes_rows, codes_columns, codes_per_group]",
    "[codes_per_group, entries, codebooks_height, codebooks_width]",
    "[codes_rows * codebooks_height]", "[..., codes_rows * codebooks_height]"};
constexpr Shapes k2x8{"[..., codes_columns * codebooks_width]", "[codes_rows, codes_columns, 2]",
                      "[2, 256, 1, codebooks_width]", "[codes_rows]", "[..., codes_rows]"};

template <class Args>
void declare_weight(Op<Args>& op, const Shapes& shapes) {
  op.input(&Args::codes, "codes", shapes.codes, DType::kInt8 | DType::kUInt8 | DType::kInt16,
           "An entry of each codebook for each block of the weight, modulo the number of entries.");
  op.input(&Args::codebooks, "codebooks", shapes.codebooks, kFloats,
           "The blocks to choose from. Each codebook has a power of two of them, up to 65536.");
  op.input(&Args::scales, "scales", "[codes_rows, 1, 1, 1]", kFloats,
           "Multiplies each row of blocks.");
  op.check(check_weight<Args>);
}

void declare_linear(Op<AqlmLinearArgs>& op, const Shapes& shapes) {
  op.input(&AqlmLinearArgs::input, "input", shapes.input, kFloats, "The activations.")
      .autocast()
      .batchable();
  declare_weight(op, shapes);
  op.input(&AqlmLinearArgs::bias, "bias", shapes.bias, kFloats, "Added to each token's result.")
      .defaults_to("None")
      .added_to("output");
  op.output(&AqlmLinearArgs::output, "output", shapes.output, dtype_of("input"), "The products.");
  op.backward("_aqlm_linear_backward");
  op.kernel(Device::kCpu, linear_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(aqlm_linear));
}

}  // namespace

OPKILN_OP(aqlm_linear, AqlmLinearArgs) {
  op.doc("Multiplies by an AQLM weight, whose blocks are scaled sums of codebook entries.");
  declare_linear(op, kAnyScheme);
}

OPKILN_OP(code2x8_lut_matmat, AqlmLinearArgs) {
  op.doc("aqlm_linear for two codebooks of 256 entries, under the name that AQLM's users know.");
  declare_linear(op, k2x8);
}

OPKILN_OP(_aqlm_linear_backward, AqlmBackwardArgs) {
  op.doc("The gradient of aqlm_linear's input, grad_output w.");
  op.input(&AqlmBackwardArgs::grad_output, "grad_output", kAnyScheme.output, kFloats,
           "The gradient of the products.")
      .batchable();
  declare_weight(op, kAnyScheme);
  op.output(&AqlmBackwardArgs::grad_input, "grad_input", kAnyScheme.input, dtype_of("grad_output"),
            "The gradient of the activations.");
  op.kernel(Device::kCpu, backward_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(aqlm_backward));
}

}  // namespace opkiln::ops
