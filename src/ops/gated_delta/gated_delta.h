#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

inline constexpr int kMaxDeltaHeadSize = 256;
// Added to a query's or a key's squared length, as in flash-linear-attention.
inline constexpr float kLengthEps = 1e-6F;

struct GatedDeltaArgs {
  TensorView qkv;
  TensorView gate;
  TensorView beta_and_dt;
  TensorView position;
  TensorView state;
  int64_t key_heads = 0;
  TensorView decay_rates;
  TensorView dt_bias;
  TensorView norm;
  double eps = 0;
  int64_t gate_start = 0;
  int64_t beta_start = 0;
  TensorView y;
};

// Where a value head's numbers lie.
struct DeltaHead {
  int heads;
  int index;
  int key_size;
  int value_size;
  int64_t query;  // These three are columns of qkv.
  int64_t key;
  int64_t value;
  int64_t output;  // These three are columns of y, of gate and of beta_and_dt.
  int64_t gate;
  int64_t beta;

  DeltaHead(const GatedDeltaArgs& args, int64_t head)
      : heads(static_cast<int>(args.state.size(1))),
        index(static_cast<int>(head)),
        key_size(static_cast<int>(args.state.size(2))),
        value_size(static_cast<int>(args.state.size(3))),
        query(head / (heads / args.key_heads) * key_size),
        key(query + args.key_heads * key_size),
        value(2 * args.key_heads * key_size + head * value_size),
        output(head * value_size),
        gate(args.gate_start + output),
        beta(args.beta_start + head) {}

  int64_t state_at(int64_t slot) const { return (slot * heads + index) * key_size * value_size; }
};

OPKILN_DECLARE_SIMD(Status gated_delta(const GatedDeltaArgs& args, Context& context))

}  // namespace opkiln::ops
