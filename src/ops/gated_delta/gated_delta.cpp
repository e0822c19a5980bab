#include "ops/gated_delta/gated_delta.h"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>

#include "ops/runs.h"

namespace opkiln::ops {
namespace {

using Vector = std::array<double, kMaxDeltaHeadSize>;

Status check_width(const char* name, const TensorView& matrix, int64_t least) {
  OPKILN_REQUIRE(matrix.size(1) >= least, "%s must have at least %" PRId64 " columns, got %" PRId64,
                 name, least, matrix.size(1));
  return Status::success();
}

Status check_gated_delta(const GatedDeltaArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.state.size(1) % args.key_heads == 0,
                 "key_heads must divide the %" PRId64 " heads of state, got %" PRId64,
                 args.state.size(1), args.key_heads);
  for (const int64_t size : {args.state.size(2), args.state.size(3)}) {
    OPKILN_REQUIRE(size > 0 && size % 16 == 0 && size <= kMaxDeltaHeadSize,
                   "state must have head sizes that are multiples of 16 up to %d, got %" PRId64,
                   kMaxDeltaHeadSize, size);
  }
  const int64_t heads = args.state.size(1);
  OPKILN_TRY(check_width("gate", args.gate, args.gate_start + heads * args.state.size(3)));
  OPKILN_TRY(check_width("beta_and_dt", args.beta_and_dt, args.beta_start + 2 * heads));
  return check_runs(args.position, args.qkv.size(0), args.state.size(0));
}

double at(const TensorView& matrix, int64_t row, int64_t column) {
  return load_float(matrix.data, matrix.dtype, row * matrix.size(1) + column);
}

Vector unit_vector(const TensorView& qkv, int64_t row, int64_t column, int size) {
  Vector x{};
  double squares = kLengthEps;
  for (int i = 0; i < size; ++i) squares += std::pow(at(qkv, row, column + i), 2);
  for (int i = 0; i < size; ++i) x[i] = at(qkv, row, column + i) / std::sqrt(squares);
  return x;
}

void step(const GatedDeltaArgs& args, const DeltaHead& head, int64_t row, float* state) {
  const Vector query = unit_vector(args.qkv, row, head.query, head.key_size);
  const Vector key = unit_vector(args.qkv, row, head.key, head.key_size);
  const double beta = 1 / (1 + std::exp(-at(args.beta_and_dt, row, head.beta)));
  const double dt =
      at(args.beta_and_dt, row, head.beta + head.heads) + args.dt_bias.as<float>()[head.index];
  const double softplus = std::max(dt, 0.0) + std::log1p(std::exp(-std::abs(dt)));
  const double decay = std::exp(-args.decay_rates.as<float>()[head.index] * softplus);

  Vector output{};
  double squares = 0;
  for (int j = 0; j < head.value_size; ++j) {
    double recalled = 0;
    for (int i = 0; i < head.key_size; ++i) recalled += key[i] * state[i * head.value_size + j];
    const double delta = beta * (at(args.qkv, row, head.value + j) - decay * recalled);
    for (int i = 0; i < head.key_size; ++i) {
      float& held = state[i * head.value_size + j];
      held = static_cast<float>(decay * held + key[i] * delta);
      output[j] += query[i] * held / std::sqrt(head.key_size);
    }
    squares += output[j] * output[j];
  }
  for (int j = 0; j < head.value_size; ++j) {
    const double gate = at(args.gate, row, head.gate + j);
    const double normed =
        output[j] / std::sqrt(squares / head.value_size + args.eps) * args.norm.as<float>()[j];
    store_float(args.y.data, args.y.dtype, row * args.y.size(1) + head.output + j,
                static_cast<float>(normed * gate / (1 + std::exp(-gate))));
  }
}

Status gated_delta_reference(const GatedDeltaArgs& args, Context& context) {
  context.parallel_for(args.state.size(1), [&](int64_t index, int /*worker*/) {
    const DeltaHead head(args, index);
    int64_t row = 0;
    for (const Run& run : Runs(args.position, args.y.size(0))) {
      if (run.tokens == 0) continue;
      float* state = args.state.as<float>() + head.state_at(run.slot);
      if (run.position == 0) std::fill_n(state, head.key_size * head.value_size, 0.0F);
      for (int64_t token = 0; token < run.tokens; ++token) step(args, head, row++, state);
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_gated_delta, GatedDeltaArgs) {
  using Args = GatedDeltaArgs;
  op.doc(
      "Gated DeltaNet. With q and k at unit length, each token decays a head's state S, adds "
      "beta k (v - k S) to it, and reads q S / sqrt(K). That is normalized, and gated.");
  op.input(&Args::qkv, "qkv", "[T, 2 * key_heads * K + H * V]", kFloats,
           "Queries, keys, then values.");
  op.input(&Args::gate, "gate", "[T, GW]", dtype_of("qkv"),
           "H V columns, whose SiLU multiplies the result.");
  op.input(&Args::beta_and_dt, "beta_and_dt", "[T, BW]", dtype_of("qkv"),
           "Each head's beta before a sigmoid, then its time step before a softplus.");
  op.input(&Args::position, "position", "[...]", DType::kInt64, kRunsDoc);
  op.mutated(&Args::state, "state", "[S, H, K, V]", DType::kFloat32,
             "Each slot's. A run at position 0 starts from zeros.");
  op.scalar(&Args::key_heads, "key_heads", "Neighbouring heads share a query and a key.")
      .range(1, 1024);
  op.input(&Args::decay_rates, "decay_rates", "[H]", DType::kFloat32,
           "The decay is exp(-rate * softplus(dt + dt_bias)).");
  op.input(&Args::dt_bias, "dt_bias", "[H]", DType::kFloat32, "See decay_rates.");
  op.input(&Args::norm, "norm", "[V]", DType::kFloat32, "The gains of each head's RMS norm.");
  op.scalar(&Args::eps, "eps", "Added to that norm's mean square.");
  op.scalar(&Args::gate_start, "gate_start", "The first of those columns of gate.")
      .range(0, INT32_MAX)
      .defaults_to("0");
  op.scalar(&Args::beta_start, "beta_start", "That of beta_and_dt.")
      .range(0, INT32_MAX)
      .defaults_to("0");
  op.output(&Args::y, "y", "[T, H * V]", dtype_of("qkv"), "Each head's result.");
  op.check(check_gated_delta);
  op.kernel(Device::kCpu, gated_delta_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(gated_delta));
}

}  // namespace opkiln::ops
