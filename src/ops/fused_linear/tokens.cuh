// Brings a few tokens into shared memory, through their norm if they have one. Every block does
// all of it, which takes less time than a kernel of its own takes to start. Up to 8,192 features,
// the squares are added in rms_norm.cu's order, so the norm has the same bits folded or not.
#pragma once

#include <cstdint>

#include "kernels/cuda/vectors.cuh"
#include "quant/cuda/decode.cuh"

namespace opkiln::ops::fused {

using namespace quant;
using namespace quant::gpu;

inline constexpr int kVector = 8;  // Activations in 16 bytes.
inline constexpr int kTileVectors = kTileColumns / kVector;

// A vector's place in shared memory. The gaps keep a chunk's four tiles in different banks.
__host__ __device__ constexpr int place_of(int vector) { return vector + (vector >> 3); }

// All are aligned to 16 bytes. Without gains there is no norm.
struct Tokens {
  const uint4* x;
  int count;
  int width;  // In vectors.
  int spans;  // Of a vector for each lane. Zeros fill the last.
  const uint4* residual = nullptr;
  const uint4* gains = nullptr;
  DType gain_dtype = DType::kFloat32;
  float eps = 0;
  uint4* normed = nullptr;
  uint4* sum = nullptr;

  // Two more vectors keep neighbouring tokens in different banks too.
  __host__ __device__ int stride() const { return place_of(spans * kWarpSize) + 2; }

  // After the tokens comes each span's sum of squares.
  int64_t shared_bytes() const {
    return count * (int64_t{stride()} * sizeof(uint4) + spans * sizeof(float));
  }
};

// As they are stored, so that nothing waits for the load until they are used.
struct Gains {
  uint4 stored[2] = {};

  __device__ void load(const Tokens& tokens, int vector) {
    if (vector >= tokens.width) return;
    const bool is_float = tokens.gain_dtype == DType::kFloat32;
    stored[0] = tokens.gains[is_float ? 2 * vector : vector];
    if (is_float) stored[1] = tokens.gains[2 * vector + 1];
  }

  __device__ float2 pair(DType dtype, int index) const {
    if (dtype != DType::kFloat32) return widen_stored_pair({word_of(stored[0], index), 0}, dtype);
    const uint4& four = stored[index / 2];
    return widen_stored_pair({word_of(four, index % 2 * 2), word_of(four, index % 2 * 2 + 1)},
                             dtype);
  }
};

// The block's warps take turns at the spans of all tokens. A lane is threadIdx.x.
template <class T>
class TokenLoader {
 public:
  // Gains are constants, so this need not wait for the kernels ahead.
  __device__ TokenLoader(const Tokens& tokens, uint4* shared, int warp, int warps)
      : tokens_(tokens), shared_(shared), warps_(warps), first_span_(warp) {
    for (; first_span_ >= tokens.spans; first_span_ -= tokens.spans) ++first_token_;
    if (has_norm() && first_token_ < tokens.count) gains_.load(tokens, first_vector());
  }

  // For the whole block.
  __device__ void run() {
    if (has_norm()) {
      for_each([&](int token, int vector, bool /*is_first*/) { add(token, vector); });
      __syncthreads();
      for_each([&](int token, int vector, bool is_first) {
        if (!is_first) gains_.load(tokens_, vector);
        normalize(token, vector);
      });
    } else {
      for_each([&](int token, int vector, bool /*is_first*/) {
        copy_async(place(token, vector), tokens_.x + at(token, min(vector, tokens_.width - 1)),
                   vector < tokens_.width);
      });
      await_copies();
    }
    __syncthreads();
  }

 private:
  __device__ static int lane() { return threadIdx.x; }
  __device__ bool has_norm() const { return tokens_.gains != nullptr; }
  __device__ int first_vector() const { return first_span_ * kWarpSize + lane(); }
  __device__ static bool writes_results() { return blockIdx.x == gridDim.x - 1; }
  __device__ int at(int token, int vector) const { return token * tokens_.width + vector; }

  __device__ uint4* place(int token, int vector) const {
    return shared_ + token * tokens_.stride() + place_of(vector);
  }

  __device__ float* squares(int token) const {
    return reinterpret_cast<float*>(place(tokens_.count, 0)) + token * tokens_.spans;
  }

  template <class Body>
  __device__ void for_each(const Body& body) const {
    int span = first_span_;
    bool is_first = true;
#pragma unroll 1
    for (int token = first_token_; token < tokens_.count; ++token, span -= tokens_.spans) {
#pragma unroll 1
      for (; span < tokens_.spans; span += warps_, is_first = false) {
        body(token, span * kWarpSize + lane(), is_first);
      }
    }
  }

  __device__ void add(int token, int vector) const {
    uint4 x = {};
    uint4 residual = {};
    if (vector < tokens_.width) {
      x = tokens_.x[at(token, vector)];
      if (tokens_.residual != nullptr) residual = tokens_.residual[at(token, vector)];
    }
    float total = 0;
    const auto add_pair = [&](uint32_t a, uint32_t b) {
      const uint32_t pair = as_word(__hadd2(as_pair<T>(a), as_pair<T>(b)));
      const float2 values = widen_pair<T>(pair);
      total = fmaf(values.y, values.y, fmaf(values.x, values.x, total));
      return pair;
    };
    *place(token, vector) = {add_pair(x.x, residual.x), add_pair(x.y, residual.y),
                             add_pair(x.z, residual.z), add_pair(x.w, residual.w)};
    const float sum = warp_sum(total);
    if (lane() == 0) squares(token)[vector / kWarpSize] = sum;
  }

  __device__ void normalize(int token, int vector) const {
    float total = 0;
#pragma unroll 1
    for (int span = lane(); span < tokens_.spans; span += kWarpSize) total += squares(token)[span];
    const float scale = rsqrtf(warp_sum(total) / (tokens_.width * kVector) + tokens_.eps);
    if (vector >= tokens_.width) return;
    const uint4 sum = *place(token, vector);
    const auto scaled = [&](int index) {
      const float2 values = widen_pair<T>(word_of(sum, index));
      const float2 gains = gains_.pair(tokens_.gain_dtype, index);
      return round_pair<T>({values.x * scale * gains.x, values.y * scale * gains.y});
    };
    const uint4 normed = {scaled(0), scaled(1), scaled(2), scaled(3)};
    *place(token, vector) = normed;
    if (!writes_results()) return;
    tokens_.sum[at(token, vector)] = sum;
    tokens_.normed[at(token, vector)] = normed;
  }

  const Tokens& tokens_;
  uint4* shared_;
  int warps_;
  int first_token_ = 0;
  int first_span_;
  Gains gains_;
};

}  // namespace opkiln::ops::fused
