// Small ops that between them use every feature of a declaration.
#include <algorithm>
#include <cinttypes>
#include <numeric>
#include <optional>

#include "opkiln/op.h"

namespace {

using namespace opkiln;

enum class Sign : int32_t { kPlus, kMinus };

struct AffineArgs {
  TensorView x;
  double factor;
  std::optional<TensorView> bias;
  std::optional<int64_t> shift;
  Sign sign;
  bool doubled;
  TensorView y;
};

Status affine(const AffineArgs& args, Context& /*context*/) {
  const double factor = args.factor * (args.sign == Sign::kMinus ? -1 : 1) * (args.doubled ? 2 : 1);
  for (int64_t index = 0; index < args.x.numel(); ++index) {
    double value = load_float(args.x.data, args.x.dtype, index) * factor + args.shift.value_or(0);
    if (args.bias) value += load_float(args.bias->data, args.bias->dtype, index % args.x.size(-1));
    store_float(args.y.data, args.y.dtype, index, static_cast<float>(value));
  }
  return Status::success();
}

void declare_factor(Op<AffineArgs>& op) {
  op.choice(&AffineArgs::sign, "sign", "plus|minus", "The factor's sign.").defaults_to("'plus'");
  op.scalar(&AffineArgs::doubled, "doubled", "Whether to double the factor.").defaults_to("False");
  op.kernel(Device::kCpu, affine);
}

struct PositivesArgs {
  TensorView x;
  TensorView values;
  TensorView places;
};

Status positives(const PositivesArgs& args, Context& context) {
  int64_t count = 0;
  for (int64_t index = 0; index < args.x.size(0); ++index) {
    const float value = args.x.as<float>()[index * args.x.stride(0)];
    if (value <= 0) continue;
    args.values.as<float>()[count] = value;
    args.places.as<int64_t>()[count++] = index;
  }
  context.set_count(count);
  return Status::success();
}

struct ScatterArgs {
  TensorView values;
  TensorView places;
  int64_t length;
  TensorView spread;
};

Status scatter(const ScatterArgs& args, Context& /*context*/) {
  std::fill_n(args.spread.as<float>(), args.length, 0.0F);
  for (int64_t index = 0; index < args.values.size(0); ++index) {
    const int64_t place = args.places.as<int64_t>()[index];
    OPKILN_REQUIRE(place >= 0 && place < args.length, "places has the bad index %" PRId64, place);
    args.spread.as<float>()[place] = args.values.as<float>()[index];
  }
  return Status::success();
}

struct FillArgs {
  TensorView like;
  IntList size;
  DType dtype;
  TensorView filled;
};

Status fill(const FillArgs& args, Context& /*context*/) {
  for (int64_t index = 0; index < args.filled.numel(); ++index) {
    store_float(args.filled.data, args.dtype, index, *args.like.as<float>());
  }
  return Status::success();
}

struct AccumulateArgs {
  TensorView total;
  TensorView x;
  TensorView before;
};

Status accumulate(const AccumulateArgs& args, Context& /*context*/) {
  std::copy_n(args.total.as<float>(), args.total.numel(), args.before.as<float>());
  for (int64_t index = 0; index < args.x.numel(); ++index) {
    args.total.as<float>()[index] += args.x.as<float>()[index];
  }
  return Status::success();
}

struct StoreArgs {
  TensorView cache;
  TensorView rows;
  int64_t start;
};

Status store(const StoreArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.start + args.rows.size(0) <= args.cache.size(0), "cache is full");
  std::copy_n(args.rows.as<float>(), args.rows.numel(),
              args.cache.as<float>() + args.start * args.cache.size(1));
  return Status::success();
}

struct JoinArgs {
  TensorList parts;
  std::optional<TensorList> biases;
  TensorView joined;
  TensorView firsts;
};

Status join(const JoinArgs& args, Context& /*context*/) {
  auto* next = args.joined.as<float>();
  for (int index = 0; index < args.parts.size; ++index) {
    const TensorView& part = args.parts[index];
    args.firsts.as<int64_t>()[index] = next - args.joined.as<float>();
    next = std::copy_n(part.as<float>(), part.numel(), next);
  }
  for (const TensorView& bias : args.biases.value_or(TensorList{})) {
    for (int64_t index = 0; index < args.joined.numel(); ++index) {
      args.joined.as<float>()[index] += bias.as<float>()[index % bias.size(0)];
    }
  }
  return Status::success();
}

struct JoinBackwardArgs {
  TensorView grad_joined;
  std::optional<TensorList> biases;
  TensorView grad_parts;
};

Status join_backward(const JoinBackwardArgs& args, Context& /*context*/) {
  std::copy_n(args.grad_joined.as<float>(), args.grad_joined.numel(), args.grad_parts.as<float>());
  return Status::success();
}

// The running sum over every dimension, so no index of "..." stands on its own.
struct RunningSumArgs {
  TensorView x;
  TensorView sums;
};

Status running_sum(const RunningSumArgs& args, Context& /*context*/) {
  std::partial_sum(args.x.as<float>(), args.x.as<float>() + args.x.numel(), args.sums.as<float>());
  return Status::success();
}

}  // namespace

OPKILN_OP(join, JoinArgs) {
  op.doc("Concatenates rows, and adds each bias to them.");
  op.input(&JoinArgs::parts, "parts", "[*M, C]", DType::kFloat32, "The rows.");
  op.input(&JoinArgs::biases, "biases", "[C]", dtype_of("parts"), "Added to each row.")
      .defaults_to("None")
      .constant();
  op.output(&JoinArgs::joined, "joined", "[M, C]", dtype_of("parts"), "All rows.");
  op.output(&JoinArgs::firsts, "firsts", "[len(parts)]", DType::kInt64, "Where each part starts.");
  op.backward("join_backward");
  op.kernel(Device::kCpu, join);
}

OPKILN_OP(join_backward, JoinBackwardArgs) {
  using Args = JoinBackwardArgs;
  op.doc("The gradient of join.");
  op.input(&Args::grad_joined, "grad_joined", "[M, C]", DType::kFloat32, "That of all rows.");
  op.input(&Args::biases, "biases", "[C]", DType::kFloat32, "Unused.");
  op.output(&Args::grad_parts, "grad_parts", "[M, C]", DType::kFloat32, "Those of the parts.");
  op.kernel(Device::kCpu, join_backward);
}

OPKILN_OP(running_sum, RunningSumArgs) {
  op.doc("The running sum of all elements.");
  op.input(&RunningSumArgs::x, "x", "[...]", DType::kFloat32, "The values.");
  op.output(&RunningSumArgs::sums, "sums", "[...]", dtype_of("x"), "The sums.");
  op.kernel(Device::kCpu, running_sum);
}

OPKILN_OP(affine, AffineArgs) {
  op.doc("x * factor + bias + shift.");
  op.input(&AffineArgs::x, "x", "[..., C]", kFloats, "The values.").batchable();
  op.scalar(&AffineArgs::factor, "factor", "What to multiply by.");
  op.input(&AffineArgs::bias, "bias", "[C]", dtype_of("x"), "Added to each row.")
      .defaults_to("None")
      .added_to("y");
  op.scalar(&AffineArgs::shift, "shift", "Added to each value.").range(-9, 9).defaults_to("None");
  declare_factor(op);
  op.output(&AffineArgs::y, "y", "[..., C]", dtype_of("x"), "The results.");
  op.backward("affine_backward");
}

OPKILN_OP(affine_backward, AffineArgs) {
  op.doc("The gradient of affine's x.");
  op.input(&AffineArgs::x, "grad_y", "[..., C]", kFloats, "The gradient of the results.");
  op.scalar(&AffineArgs::factor, "factor", "What was multiplied by.");
  declare_factor(op);
  op.output(&AffineArgs::y, "grad_x", "[..., C]", dtype_of("grad_y"), "The gradient of x.");
}

OPKILN_OP(positives, PositivesArgs) {
  op.doc("The values above zero, and where they were.");
  op.input(&PositivesArgs::x, "x", "[N]", DType::kFloat32, "The values.").any_strides();
  op.output(&PositivesArgs::values, "values", "[at_most(N)]", dtype_of("x"), "Those above zero.");
  op.output(&PositivesArgs::places, "places", "[at_most(N)]", DType::kInt64, "Their indices.");
  op.backward("positives_backward");
}

OPKILN_OP(positives_backward, ScatterArgs) {
  op.doc("The gradient of positives.");
  op.input(&ScatterArgs::values, "grad_values", "[M]", DType::kFloat32, "That of the values.");
  op.input(&ScatterArgs::places, "places", "[M]", DType::kInt64, "Where they were.");
  op.scalar(&ScatterArgs::length, "N", "The length of x.").symbolic();
  op.output(&ScatterArgs::spread, "grad_x", "[N]", DType::kFloat32, "The gradient of x.");
  op.kernel(Device::kCpu, scatter);
}

OPKILN_KERNELS(positives, PositivesArgs) { op.kernel(Device::kCpu, positives); }

OPKILN_OP(fill, FillArgs) {
  op.doc("A matrix of one value.");
  op.input(&FillArgs::like, "like", "[]", DType::kFloat32, "The value.").constant();
  op.scalar(&FillArgs::size, "size", "The rows, and half the columns.")
      .range(0, 1 << 30)
      .symbolic();
  op.dtype(&FillArgs::dtype, "dtype", kFloats, "The matrix's dtype.");
  op.output(&FillArgs::filled, "filled", "[size[0], max(2 * size[1], 1)]", dtype_of("dtype"),
            "The matrix.");
  op.kernel(Device::kCpu, fill);
}

OPKILN_OP(accumulate, AccumulateArgs) {
  op.doc("Adds x to total in place.");
  op.mutated(&AccumulateArgs::total, "total", "[N]", DType::kFloat32, "The running total.");
  op.input(&AccumulateArgs::x, "x", "[N]", dtype_of("total"), "What to add.");
  op.output(&AccumulateArgs::before, "before", "[N]", dtype_of("total"), "The total as it was.");
  op.kernel(Device::kCpu, accumulate);
}

OPKILN_OP(store, StoreArgs) {
  op.doc("Writes rows into a cache, and has no output.");
  op.mutated(&StoreArgs::cache, "cache", "[L, C]", DType::kFloat32, "The cache.");
  op.input(&StoreArgs::rows, "rows", "[T, C]", dtype_of("cache"), "The new rows.");
  op.scalar(&StoreArgs::start, "start", "Where the first one goes.").range(0, 1 << 30).symbolic();
  op.kernel(Device::kCpu, store);
}
