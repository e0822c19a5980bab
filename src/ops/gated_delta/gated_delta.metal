// The recurrence, token by token. No column of a head's state depends on another, so a SIMD group
// holds four of them in registers through a run. What a whole head shares comes before and after.
#include "kernels/metal/runs.metal.h"

using namespace opkiln;

enum : int { kMaxHeadSize = 256, kRowsPerLane = kMaxHeadSize / tiles::kLanes };

// As DeltaHead in gated_delta.h.
struct DeltaShape {
  int2 heads;  // Of the values, then of the keys.
  int2 sizes;  // Of a key, then of a value.

  long query_at(long token, int head) const {
    return token * (2 * heads.y * sizes.x + heads.x * sizes.y) +
           head / (heads.x / heads.y) * sizes.x;
  }
  long key_at(long token, int head) const { return query_at(token, head) + heads.y * sizes.x; }
  long value_at(long token, int head) const {
    return query_at(token, 0) + 2 * heads.y * sizes.x + head * sizes.y;
  }
  long head_at(long token, int head) const { return token * heads.x + head; }
};

// A `layout` is a matrix's number of columns, and the first that is read.

// Gives the factors of the query and of the key, beta, and the decay. The grid is [head][token].
kernel void delta_factors(device const void* qkv, device const void* beta_and_dt,
                          device const float* decay_rates, device const float* dt_bias,
                          device packed_float4* factors, constant DType& dtype,
                          constant int2& heads, constant int2& sizes, constant int2& beta_layout,
                          constant float& length_eps, uint2 group [[threadgroup_position_in_grid]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const DeltaShape shape = {heads, sizes};
  const Floats inputs = {qkv, dtype};
  float2 squares = float2(0.0F);
  for (int i = lane; i < sizes.x; i += tiles::kLanes) {
    const float2 pair = float2(inputs[shape.query_at(group.y, group.x) + i],
                               inputs[shape.key_at(group.y, group.x) + i]);
    squares += pair * pair;
  }
  squares = simd_sum(squares);
  if (lane != 0) return;
  const long at = long(group.y) * beta_layout.x + beta_layout.y + group.x;
  const float dt = load_float(beta_and_dt, dtype, at + heads.x) + dt_bias[group.x];
  // Metal has no log1p, and 1 + small would lose most of it.
  const float small = precise::exp(-abs(dt));
  const float rest = small < 1e-3F ? small * (1.0F - 0.5F * small) : precise::log(1.0F + small);
  factors[shape.head_at(group.y, group.x)] =
      float4(precise::rsqrt((squares.x + length_eps) * static_cast<float>(sizes.x)),
             precise::rsqrt(squares.y + length_eps),
             1.0F / (1.0F + precise::exp(-load_float(beta_and_dt, dtype, at))),
             precise::exp(-decay_rates[group.x] * (max(dt, 0.0F) + rest)));
}

// The grid is [sixteen columns][head][run].
kernel void delta_recurrence(device const void* qkv, device const packed_float4* factors,
                             device const long* runs, device packed_float4* state,
                             device packed_float4* outputs, constant DType& dtype,
                             constant int2& heads, constant int2& sizes, constant int& listed,
                             constant long& slots, constant long& tokens,
                             uint3 group [[threadgroup_position_in_grid]],
                             uint simdgroup [[simdgroup_index_in_threadgroup]],
                             uint lane [[thread_index_in_simdgroup]]) {
  const Run run = run_of(runs, listed == 0 ? 0 : group.z + 1, tokens, 2 * tokens);
  if (run.tokens == 0 || !run.is_good(slots, tokens)) return;
  const DeltaShape shape = {heads, sizes};
  const Floats inputs = {qkv, dtype};
  const int head = group.y;
  const int quads = sizes.y / 4;
  const int quad = group.x * 4 + simdgroup;
  device packed_float4* stored = state + shape.head_at(run.slot, head) * sizes.x * quads + quad;
  float4 held[kRowsPerLane];
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i) {
    const int row = i * tiles::kLanes + lane;
    held[i] = row < sizes.x && run.position > 0 ? float4(stored[row * quads]) : float4(0.0F);
  }
  for (long token = run.first_token; token < run.first_token + run.tokens; ++token) {
    const float4 own = float4(factors[shape.head_at(token, head)]);
    const long query_at = shape.query_at(token, head);
    const long key_at = shape.key_at(token, head);
    float keys[kRowsPerLane];
    float4 recalled = float4(0.0F);
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = i * tiles::kLanes + lane;
      if (row >= sizes.x) continue;
      keys[i] = inputs[key_at + row] * own.y;
      held[i] *= own.w;
      recalled += held[i] * keys[i];
    }
    const float4 value = inputs.four(shape.value_at(token, head) + 4 * quad);
    const float4 update = (value - simd_sum(recalled)) * own.z;
    float4 output = float4(0.0F);
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = i * tiles::kLanes + lane;
      if (row >= sizes.x) continue;
      held[i] += update * keys[i];
      output += held[i] * inputs[query_at + row];
    }
    output = simd_sum(output) * own.x;
    if (lane == 0) outputs[shape.head_at(token, head) * quads + quad] = output;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i) {
    const int row = i * tiles::kLanes + lane;
    if (row < sizes.x) stored[row * quads] = held[i];
  }
}

// The norm and the gate. The grid is [head][token].
kernel void delta_gate(device const float* outputs, device const void* gate,
                       device const long* runs, device const float* norm, device void* y,
                       constant DType& dtype, constant int2& heads, constant int2& sizes,
                       constant int& listed, constant long& slots, constant long& tokens,
                       constant int2& gate_layout, constant float& eps,
                       uint2 group [[threadgroup_position_in_grid]],
                       uint lane [[thread_index_in_simdgroup]]) {
  const long first = DeltaShape{heads, sizes}.head_at(group.y, group.x) * sizes.y;
  const Run run = run_of(runs, listed, tokens, group.y);
  if (!run.has(group.y) || !run.is_good(slots, tokens)) {
    for (int j = lane; j < sizes.y; j += tiles::kLanes) store_float(y, dtype, first + j, 0.0F);
    return;
  }
  const long first_gate = long(group.y) * gate_layout.x + gate_layout.y + group.x * sizes.y;
  float squares = 0.0F;
  for (int j = lane; j < sizes.y; j += tiles::kLanes) {
    squares = fma(outputs[first + j], outputs[first + j], squares);
  }
  const float scale = precise::rsqrt(simd_sum(squares) / static_cast<float>(sizes.y) + eps);
  for (int j = lane; j < sizes.y; j += tiles::kLanes) {
    const float own = load_float(gate, dtype, first_gate + j);
    const float normed = outputs[first + j] * scale * norm[j];
    store_float(y, dtype, first + j, normed * own / (1.0F + precise::exp(-own)));
  }
}
