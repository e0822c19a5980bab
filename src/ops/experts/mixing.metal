// The ops around the experts' products.
#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

// A SIMD group for each token and expert.
kernel void router_logits(device const void* x, device const void* weight, device const void* bias,
                          device float* logits, constant ulong& dtypes, constant long& count,
                          constant long& width, uint2 group [[threadgroup_position_in_grid]],
                          uint lane [[thread_index_in_threadgroup]]) {
  const Floats inputs = {x, dtype_at(dtypes, 0)};
  const Floats weights = {weight, dtype_at(dtypes, 1)};
  const Floats biases = {bias, dtype_at(dtypes, 2)};
  float sum = 0.0F;
  for (long k = 4 * lane; k < width; k += 4 * tiles::kLanes) {
    const int left = static_cast<int>(min(width - k, static_cast<long>(4)));
    sum += dot(inputs.four(group.x * width + k, left), weights.four(group.y * width + k, left));
  }
  sum = simd_sum(sum) + (biases.exists() ? biases[group.y] : 0.0F);
  if (lane == 0) logits[group.x * count + group.y] = sum;
}

// A SIMD group for each token. Each round finds the best expert that ranks after the last one.
// `scoring` is that of experts.h.
kernel void choose_experts(device const float* all_logits, device long* experts,
                           device float* shares, constant int& count, constant int& top_k,
                           constant int& scoring, device const void* expert_scales,
                           constant ulong& dtypes, uint token [[threadgroup_position_in_grid]],
                           uint lane [[thread_index_in_threadgroup]]) {
  device const float* logits = all_logits + static_cast<long>(token) * count;
  const long first = static_cast<long>(token) * top_k;
  const Floats scales = {expert_scales, dtype_at(dtypes, 0)};
  float last = INFINITY;
  int last_expert = -1;
  float peak = 0.0F;
  float total = 0.0F;
  for (int round = 0; round < top_k; ++round) {
    float best = -INFINITY;
    int best_expert = count;
    for (int expert = lane; expert < count; expert += tiles::kLanes) {
      const float rank = isnan(logits[expert]) ? -INFINITY : logits[expert];
      const bool is_left = rank < last || (rank == last && expert > last_expert);
      if (!is_left || (rank <= best && best_expert < count)) continue;
      best = rank;
      best_expert = expert;
    }
    last = simd_max(best);
    last_expert = simd_min(best == last ? best_expert : count);
    const float logit = logits[last_expert];
    if (round == 0) peak = logit;
    const float share =
        scoring == 2 ? 1.0F / (1.0F + precise::exp(-logit)) : precise::exp(logit - peak);
    total += share;
    if (lane != 0) continue;
    experts[first + round] = last_expert;
    shares[first + round] = scales.exists() ? share * scales[last_expert] : share;
  }
  if (scoring == 0) {
    total = 0.0F;
    for (int expert = lane; expert < count; expert += tiles::kLanes) {
      total += precise::exp(logits[expert] - peak);
    }
    total = simd_sum(total);
  }
  if (lane != 0 || scoring == 2) return;
  for (int round = 0; round < top_k; ++round) shares[first + round] /= total;
}

kernel void clamped_swiglu(device const void* pairs, device void* y, constant ulong& dtypes,
                           constant uint& count, constant float& slope, constant float& limit,
                           uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Floats inputs = {pairs, dtype_at(dtypes, 0)};
  float gate = inputs[2 * static_cast<long>(index)];
  float up = inputs[2 * static_cast<long>(index) + 1];
  // fmin would drop a NaN.
  if (gate > limit) gate = limit;
  if (up > limit) up = limit;
  if (up < -limit) up = -limit;
  store_float(y, inputs.dtype, index, gate / (1.0F + precise::exp(-slope * gate)) * (up + 1.0F));
}

kernel void mix_experts(device const void* outputs, device const float* shares,
                        device const void* shared, device const float* shared_share, device void* y,
                        constant ulong& dtypes, constant uint& top_k, constant uint& width,
                        constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Floats rows = {outputs, dtype_at(dtypes, 0)};
  const Floats common = {shared, dtype_at(dtypes, 1)};
  const long token = index / width;
  float sum = common.exists() ? common[index] : 0.0F;
  if (dtype_at(dtypes, 2) != DType::kOther) sum *= shared_share[token];
  for (long pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
    sum = fma(rows[pair * width + index % width], shares[pair], sum);
  }
  store_float(y, rows.dtype, index, sum);
}
