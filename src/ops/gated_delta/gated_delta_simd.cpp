// One task is one head of one run. With g a token's decay, and S the state before a chunk:
//
//   u[t] = beta[t] (v[t] - G[t] k[t] S - sum over s < t of D[t][s] (k[t] . k[s]) u[s])
//   o[t] = G[t] q[t] S + sum over s <= t of D[t][s] (q[t] . k[s]) u[s]
//   S    = G[last] S + sum over s of D[last][s] k[s] u[s]
//
// where G[t] is the product of g up to t, and D[t][s] that of g after s up to t. So a chunk reads S
// twice and writes it once, in matrix products, where a token alone does the same for itself.
#include "ops/gated_delta/gated_delta.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/transpose.h"
#include "opkiln/simd/exp.h"
#include "ops/gated_delta/small_product.h"
#include "ops/runs.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::FloatRows;
using simd::F32;
using simd::kLanes;

// The work within a chunk grows with its square, and 16 tokens already fill a product's tiles.
constexpr int64_t kChunk = 16;
constexpr int64_t kFewestInChunk = 6;
// A smaller factor counts as zero. It would lead to denormals, which are a hundred times slower.
constexpr float kLeastDecay = 1e-15F;

struct Scratch {
  float keys_and_queries[2 * kChunk * kMaxDeltaHeadSize];  // [2 kChunk, K]
  float key_columns[kMaxDeltaHeadSize * kChunk];           // [K, kChunk]
  float reads[2 * kChunk * kMaxDeltaHeadSize];             // [2 kChunk, V]: k S, then q S or o.
  float updates[kChunk * kMaxDeltaHeadSize];               // [kChunk, V]: v, then u.
  float overlaps[2 * kChunk][kChunk];                      // k . k, then q . k.
  float decays[kChunk];
  float betas[kChunk];
};

float dot(const float* a, const float* b, int64_t size) {
  F32 sums = {};
  for (int64_t at = 0; at < size; at += kLanes) {
    sums = simd::fma(simd::load(a + at), simd::load(b + at), sums);
  }
  return simd::reduce_sum(sums);
}

void set_length(float* x, int64_t size, float length) {
  const float factor = length / std::sqrt(dot(x, x, size) + kLengthEps);
  for (int64_t at = 0; at < size; at += kLanes) simd::store(x + at, simd::load(x + at) * factor);
}

template <class Real>
Real flushed(Real decay) {
  return decay < kLeastDecay ? Real{} : decay;
}

class Recurrence {
 public:
  Recurrence(const GatedDeltaArgs& args, int64_t head, int64_t slot, Scratch& scratch)
      : args_(args),
        head_(args, head),
        key_size_(head_.key_size),
        value_size_(head_.value_size),
        state_(args.state.as<float>() + head_.state_at(slot)),
        own_(scratch) {}

  // Chunks are aligned to positions, so that cutting a prompt between two changes no bit.
  void advance(const Run& run, int64_t row) {
    if (run.position == 0) std::fill_n(state_, key_size_ * value_size_, 0.0F);
    end_row_ = row + run.tokens;
    for (int64_t done = 0; done < run.tokens;) {
      const int64_t count = std::min(kChunk - (run.position + done) % kChunk, run.tokens - done);
      if (count >= kFewestInChunk) {
        take_chunk(row + done, count);
      } else {
        for (int64_t token = 0; token < count; ++token) take_token(row + done + token);
      }
      done += count;
    }
  }

 private:
  float* key(int64_t token) const { return own_.keys_and_queries + token * key_size_; }
  float* query(int64_t token) const { return key(kChunk + token); }
  float* recalled(int64_t token) const { return own_.reads + token * value_size_; }
  float* output(int64_t token) const { return recalled(kChunk + token); }
  float* update(int64_t token) const { return own_.updates + token * value_size_; }

  void take_token(int64_t row) {
    load_token(row, 0);
    read_state();
    const F32 decay = simd::splat(own_.decays[0]);
    const F32 overlap = simd::splat(dot(query(0), key(0), key_size_));
    for (int64_t at = 0; at < value_size_; at += kLanes) {
      const F32 u =
          own_.betas[0] * (simd::load(update(0) + at) - decay * simd::load(recalled(0) + at));
      simd::store(update(0) + at, u);
      simd::store(output(0) + at, simd::fma(overlap, u, decay * simd::load(output(0) + at)));
    }
    const float* u = update(0);
    const int64_t width = value_size_;
    for (int64_t i = 0; i < key_size_; ++i) {
      const F32 k = simd::splat(key(0)[i]);
      float* held = state_ + i * width;
      for (int64_t at = 0; at < width; at += kLanes) {
        simd::store(held + at, simd::fma(k, simd::load(u + at), decay * simd::load(held + at)));
      }
    }
    store_token(row, 0);
  }

  // k S and q S of one token. In decode the state comes from memory, so it is read in order.
  void read_state() const {
    constexpr int64_t kRows = 4;
    constexpr int64_t kAhead = 4096;
    const int64_t width = value_size_;
    const float* k = key(0);
    const float* q = query(0);
    float* by_key = recalled(0);
    float* by_query = output(0);
    std::fill_n(by_key, width, 0.0F);
    std::fill_n(by_query, width, 0.0F);
    for (int64_t first = 0; first < key_size_; first += kRows) {
      const float* held = state_ + first * width;
      cpu::OPKILN_SIMD::prefetch<2>(held, kAhead, kRows * width * int64_t{sizeof(float)});
      for (int64_t at = 0; at < width; at += kLanes) {
        F32 key_sum = simd::load(by_key + at);
        F32 query_sum = simd::load(by_query + at);
        OPKILN_UNROLL
        for (int64_t i = 0; i < kRows; ++i) {
          const F32 values = simd::load(held + i * width + at);
          key_sum = simd::fma(simd::splat(k[first + i]), values, key_sum);
          query_sum = simd::fma(simd::splat(q[first + i]), values, query_sum);
        }
        simd::store(by_key + at, key_sum);
        simd::store(by_query + at, query_sum);
      }
    }
  }

  void take_chunk(int64_t row, int64_t count) {
    for (int64_t token = 0; token < kChunk; ++token) {
      token < count ? load_token(row + token, token) : pad_token(token);
    }
    const int keys = head_.key_size;
    const int values = head_.value_size;
    cpu::OPKILN_SIMD::copy_transposed(key(0), keys, own_.key_columns, kChunk, kChunk, keys);
    SmallProduct{2 * kChunk, keys, kChunk, 0}(key(0), own_.key_columns, own_.overlaps[0]);
    SmallProduct{2 * kChunk, keys, values, 0}(key(0), state_, own_.reads);
    apply_decays();
    solve();
    SmallProduct{keys, kChunk, values, own_.decays[kChunk - 1]}(own_.key_columns, update(0),
                                                                state_);
    for (int64_t token = 0; token < count; ++token) store_token(row + token, token);
  }

  // Multiplies the overlaps by D and the keys' columns by D[last], and turns the decays into G.
  // Products of decays can't overflow or cancel, as differences of their logarithms do.
  void apply_decays() const {
    for (int64_t first = 0; first < kChunk; first += kLanes) {
      const simd::I32 sources = simd::lane_numbers() + static_cast<int32_t>(first);
      F32 since = {};
      for (int32_t t = 0; t < kChunk; ++t) {
        since = sources == t ? simd::splat(1.0F) : flushed(since * own_.decays[t]);
        for (float* overlap : {own_.overlaps[t] + first, own_.overlaps[kChunk + t] + first}) {
          simd::store(overlap, simd::load(overlap) * since);
        }
      }
      for (int64_t i = 0; i < key_size_; ++i) {
        float* column = own_.key_columns + i * kChunk + first;
        simd::store(column, simd::load(column) * since);
      }
    }
    for (int64_t t = 1; t < kChunk; ++t)
      own_.decays[t] = flushed(own_.decays[t] * own_.decays[t - 1]);
  }

  // Finds u by forward substitution, and o with it.
  void solve() const {
    const int64_t width = value_size_;
    for (int64_t at = 0; at < width; at += kLanes) {
      F32 u[kChunk];
      OPKILN_UNROLL
      for (int64_t t = 0; t < kChunk; ++t) {
        F32 known = own_.decays[t] * simd::load(own_.reads + t * width + at);
        F32 o = own_.decays[t] * simd::load(own_.reads + (kChunk + t) * width + at);
        OPKILN_UNROLL
        for (int64_t s = 0; s < t; ++s) {
          known = simd::fma(simd::splat(own_.overlaps[t][s]), u[s], known);
          o = simd::fma(simd::splat(own_.overlaps[kChunk + t][s]), u[s], o);
        }
        u[t] = own_.betas[t] * (simd::load(own_.updates + t * width + at) - known);
        simd::store(own_.updates + t * width + at, u[t]);
        simd::store(own_.reads + (kChunk + t) * width + at,
                    simd::fma(simd::splat(own_.overlaps[kChunk + t][t]), u[t], o));
      }
    }
  }

  // Also prefetches the same part of the next chunk: each row lies in another page.
  void load_part(const TensorView& matrix, int64_t row, int64_t column, int64_t count,
                 float* values) const {
    FloatRows(matrix).load(row, column, count, values);
    if (row + kChunk >= end_row_) return;
    const int64_t size = size_of(matrix.dtype);
    cpu::OPKILN_SIMD::prefetch<2>(matrix.data, ((row + kChunk) * matrix.size(1) + column) * size,
                                  count * size);
  }

  void load_token(int64_t row, int64_t token) const {
    load_part(args_.qkv, row, head_.query, key_size_, query(token));
    load_part(args_.qkv, row, head_.key, key_size_, key(token));
    load_part(args_.qkv, row, head_.value, value_size_, update(token));
    set_length(query(token), key_size_, 1 / std::sqrt(static_cast<float>(key_size_)));
    set_length(key(token), key_size_, 1);
    const TensorView& both = args_.beta_and_dt;
    const int64_t at = row * both.size(1) + head_.beta;
    const float dt = load_float(both.data, both.dtype, at + head_.heads) +
                     args_.dt_bias.as<float>()[head_.index];
    const float softplus = std::max(dt, 0.0F) + std::log1p(std::exp(-std::abs(dt)));
    own_.decays[token] = flushed(std::exp(-args_.decay_rates.as<float>()[head_.index] * softplus));
    own_.betas[token] = 1 / (1 + std::exp(-load_float(both.data, both.dtype, at)));
  }

  // One that leaves the state as it is.
  void pad_token(int64_t token) const {
    std::fill_n(query(token), key_size_, 0.0F);
    std::fill_n(key(token), key_size_, 0.0F);
    std::fill_n(update(token), value_size_, 0.0F);
    own_.decays[token] = 1;
    own_.betas[token] = 0;
  }

  void store_token(int64_t row, int64_t token) const {
    const int64_t width = value_size_;
    const float* o = output(token);
    const float* gains = args_.norm.as<float>();
    const float mean_square = dot(o, o, width) / static_cast<float>(width);
    const float scale = 1 / std::sqrt(mean_square + static_cast<float>(args_.eps));
    alignas(64) float values[kMaxDeltaHeadSize];
    load_part(args_.gate, row, head_.gate, width, values);
    for (int64_t at = 0; at < width; at += kLanes) {
      const F32 gate = simd::load(values + at);
      const F32 normed = simd::load(o + at) * scale * simd::load(gains + at);
      simd::store(values + at, normed * gate / (1.0F + simd::exp(-gate)));
    }
    FloatRows(args_.y).store(row, head_.output, width, values);
  }

  const GatedDeltaArgs& args_;
  DeltaHead head_;
  int64_t key_size_;
  int64_t value_size_;
  float* state_;
  Scratch& own_;
  int64_t end_row_ = 0;
};

}  // namespace

Status gated_delta(const GatedDeltaArgs& args, Context& context) {
  Scratch* scratch = nullptr;
  OPKILN_TRY(context.scratch(scratch, context.threads()));
  const Runs runs(args.position, args.qkv.size(0));
  int64_t* first_rows = nullptr;
  OPKILN_TRY(context.scratch(first_rows, runs.size()));
  for (int64_t at = 0, row = 0; at < runs.size(); row += runs[at++].tokens) first_rows[at] = row;
  const int64_t heads = args.state.size(1);
  context.parallel_for(runs.size() * heads, [&](int64_t task, int worker) {
    const Run& run = runs[task / heads];
    if (run.tokens == 0) return;
    Recurrence(args, task % heads, run.slot, scratch[worker])
        .advance(run, first_rows[task / heads]);
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
