// Scales are read where they lie, in step with the codes, and the streams are unrolled. Every
// instruction saved leaves room for more reads in flight.
#include "quant/cpu/int8_token.h"

#include "quant/cpu/int8_dot.h"
#include "quant/visit_bits.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

constexpr int kScalesAhead = 256;

// The values of one group, for vector `v` of a tile's rows.
template <class T>
OPKILN_ALWAYS_INLINE F32 load_group(const T* values, int v) {
  if (v == 0) prefetch(values, kScalesAhead, 1);
  if constexpr (std::is_integral_v<T>) {
    return simd::to_float(simd::widen(values + v * kLanes));
  } else {
    return simd::load(values + v * kLanes);
  }
}

// A form of weight has a Place for each stream, which moves along its row of tiles, and adds the
// dot products of a tile's kSteps steps to that stream's totals.

// Float16 scales, with any float16 offsets and any zero points, in groups of 2^n tiles.
class PlainScales {
 public:
  static constexpr int kSteps = 1;
  using Place = int64_t;

  PlainScales(const PackedMatrix& weights, const Streams& streams)
      : scales_(static_cast<const Float16*>(weights.stored.scales)),
        offsets_(static_cast<const Float16*>(weights.stored.offsets)),
        zeros_(weights.stored.zeros),
        zero_point_(static_cast<float>(weights.zero_point)),
        has_offsets_(weights.has_offsets),
        group_shift_(weights.group_shift),
        first_(streams.first * weights.stored.groups * kTileRows),
        spacing_(streams.spacing * weights.stored.groups * kTileRows) {}

  Place first_place(int64_t tile) const { return first_ + (tile >> group_shift_) * kTileRows; }
  OPKILN_ALWAYS_INLINE void next_stream(Place& at) const {
    at += spacing_;
    asm("" : "+r"(at));
  }

  OPKILN_ALWAYS_INLINE void add(Place at, const I32 (&dots)[kSteps][kTileVectors],
                                const Int8Step* x, F32* totals) const {
    F32 scales[kTileVectors];
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      scales[v] = load_group(scales_ + at, v);
      totals[v] = simd::fma(simd::to_float(dots[0][v]), scales[v] * x->scale, totals[v]);
    }
    if (__builtin_expect(!has_offsets_, 1)) return;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      if (offsets_ == nullptr) break;
      totals[v] = simd::fma(load_group(offsets_ + at, v), simd::splat(x->sum), totals[v]);
    }
    if (zeros_ == nullptr) return;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const F32 offset = scales[v] * (zero_point_ - load_group(zeros_ + at, v));
      totals[v] = simd::fma(offset, simd::splat(x->sum), totals[v]);
    }
  }

 private:
  const Float16* scales_;
  const Float16* offsets_;
  const uint8_t* zeros_;
  float zero_point_;
  bool has_offsets_;
  int group_shift_;
  int64_t first_;
  int64_t spacing_;
};

// GGUF's K types: int8 scales and any offsets for each step, under float16 factors.
template <int Steps>
class SuperScales {
 public:
  static constexpr int kSteps = Steps;
  struct Place {
    int64_t group;
    const Float16* factors;
  };

  SuperScales(const PackedMatrix& weights, const Streams& streams)
      : scales_(static_cast<const int8_t*>(weights.stored.scales)),
        offsets_(static_cast<const int8_t*>(weights.stored.offsets)),
        factor_count_(weights.stored.super_factors() * kTileRows) {
    const int64_t groups = int64_t{weights.stored.groups} * kTileRows;
    const int64_t factors = weights.stored.super_groups * factor_count_;
    first_ = {streams.first * groups,
              static_cast<const Float16*>(weights.stored.super_scales) + streams.first * factors};
    group_spacing_ = streams.spacing * groups;
    factor_spacing_ = streams.spacing * factors;
  }

  Place first_place(int64_t tile) const {
    constexpr uint64_t kTiles = kSuperGroupSize / kTileColumns;
    return {first_.group + tile * kSteps * kTileRows,
            first_.factors + tile / kTiles * factor_count_};
  }
  OPKILN_ALWAYS_INLINE void next_stream(Place& at) const {
    at = {at.group + group_spacing_, at.factors + factor_spacing_};
    asm("" : "+r"(at.group), "+r"(at.factors));
  }

  OPKILN_ALWAYS_INLINE void add(Place at, const I32 (&dots)[kSteps][kTileVectors],
                                const Int8Step* x, F32* totals) const {
    const auto sum_over_steps = [&](const int8_t* values, int v, const auto& term) {
      F32 sum = load_group(values + at.group, v) * term(0);
      if constexpr (kSteps == 2) {
        const I32 second = simd::widen(values + at.group + kTileRows + v * kLanes);
        sum = simd::fma(simd::to_float(second), term(1), sum);
      }
      return sum;
    };
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const F32 sum =
          sum_over_steps(scales_, v, [&](int step) { return simd::to_float(dots[step][v]); });
      totals[v] = simd::fma(sum, load_group(at.factors, v) * x->scale, totals[v]);
    }
    if (offsets_ == nullptr) return;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const F32 sum =
          sum_over_steps(offsets_, v, [&](int step) { return simd::splat(x[step].sum); });
      totals[v] = simd::fma(sum, simd::load(at.factors + kTileRows + v * kLanes), totals[v]);
    }
  }

 private:
  const int8_t* scales_;
  const int8_t* offsets_;
  int64_t factor_count_;
  Place first_;
  int64_t group_spacing_;
  int64_t factor_spacing_;
};

// The lines to ask for while one stream's tile is multiplied.
struct Upcoming {
  uintptr_t origin;
  const int64_t* distances;

  uintptr_t operator()(int line) const { return origin + distances[line]; }
};

// The dot products of each of a tile's steps.
template <int Bits, int Steps>
struct TileDots {
  const Int8Step* x;

  explicit TileDots(const Int8Step* x) : x(x) {}

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     I32 (&dots)[Steps][kTileVectors]) const {
    OPKILN_UNROLL
    for (int step = 0; step < Steps; ++step) {
      I32 sums[1][kTileVectors];
      Dot<Bits>::template multiply<kQuads, true>(
          [&](int index, int v) {
            return step == 0 ? streamed_operand<Bits>(tile, index, v, upcoming)
                             : operand_of<Bits>(tile + v * kLanes, index);
          },
          x + step, sums);
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) dots[step][v] = sums[0][v];
    }
  }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// With the middle bytes of each quad exchanged, each int16 sum belongs to one half of the tile. So
// one pass serves both steps.
template <int Bits>
struct TileDots<Bits, 2> {
  const Int8Step* x;
  int32_t quads[kQuads];

  static OPKILN_ALWAYS_INLINE U32 part_halves(U32 quads) {
    const auto first_bytes = bit_cast<U32>(simd::lane_numbers() & 3) * 0x04040404U;
    return simd::shuffle_bytes(quads, first_bytes + 0x03010200U);
  }

  explicit TileDots(const Int8Step* x) : x(x) {
    const I32 both = simd::load(x[0].quads) | simd::load(x[1].quads);
    simd::store(quads, bit_cast<I32>(part_halves(bit_cast<U32>(both))));
    asm("" : "+m"(quads));  // A broadcast from memory is cheaper than one from a register.
  }

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     I32 (&dots)[2][kTileVectors]) const {
    constexpr int kRun = Dot<Bits>::kRun;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      uint32_t lines[Bits * kTileRows];
      OPKILN_UNROLL
      for (int at = 0; at < Bits * kTileRows; at += kTileRows) {
        simd::store(lines + at, part_halves(simd::load(tile + at + v * kLanes)));
      }
      __m256i run = {};
      OPKILN_UNROLL
      for (int index = 0; index < kQuads; ++index) {
        const __m256i products =
            _mm256_maddubs_epi16(bit_cast<__m256i>(operand_of<Bits>(lines, index)),
                                 _mm256_set1_epi32(quads[Dot<Bits>::quad_of(index, kQuads)]));
        run = index % kRun == 0 ? products : _mm256_add_epi16(run, products);
        simd::pin(run);
        constexpr int kCount = kTileVectors * kQuads;
        const int done = (v * kQuads + index) * Bits;
        if (done % kCount < Bits) cpu::OPKILN_SIMD::prefetch_after(run, upcoming(done / kCount));
        if ((index + 1) % kRun != 0) continue;
        OPKILN_UNROLL
        for (int half = 0; half < 2; ++half) {
          dots[half][v] = (index < kRun ? simd::splat(x[half].start) : dots[half][v]) +
                          bit_cast<I32>(_mm256_madd_epi16(run, _mm256_set1_epi32(1 << 16 * half)));
        }
      }
    }
  }
};
#endif

template <int Bits, class Form>
__attribute__((flatten)) void multiply_token(const PackedMatrix& weights, const Streams& streams,
                                             const Int8Step* x, float* sums) {
  const Form form(weights, streams);
  const int count = streams.count;
  const int64_t tiles = weights.stored.column_tiles;
  const int64_t spacing = streams.spacing * tiles * Bits * kTileRows;
  const int64_t ahead = codes_ahead(count);
  const uint32_t* const first = weights.stored.tile(streams.first, 0);
  // Nothing has asked for a task's first lines, and its streams should not wait for them in turn.
  for (int64_t done = 0; streams.start_task && done < ahead; done += 64) {
    for (int stream = 0; stream < count; ++stream) prefetch(first + stream * spacing, done, 1);
  }

  // Memory is fastest when the streams take turns line by line, though they are used tile by tile.
  int64_t distances[kMostStreams * Bits] = {};
  for (int line = 0; line < Bits; ++line) {
    for (int stream = 0; stream < count; ++stream) {
      distances[line * count + stream] = stream * spacing * 4 + line * 64 + ahead;
    }
  }

  F32 totals[kMostStreams][kTileVectors] = {};
  for (int64_t index = 0; index < tiles; ++index, x += Form::kSteps) {
    const TileDots<Bits, Form::kSteps> token(x);
    const uint32_t* tile = first + index * Bits * kTileRows;
    const auto origin = reinterpret_cast<uintptr_t>(tile);
    asm("" : "+m"(distances));  // Or the compiler would copy them all to the stack.
    typename Form::Place place = form.first_place(index);
    OPKILN_UNROLL
    for (int stream = 0; stream < kMostStreams; ++stream) {
      I32 dots[Form::kSteps][kTileVectors];
      token.multiply(tile, {origin, distances + stream * Bits}, dots);
      form.add(place, dots, x, totals[stream]);
      if (stream + 1 == count) break;
      // The empty asm, here and in the form, stops the compiler from spilling each stream's places.
      tile += spacing;
      asm("" : "+r"(tile));
      form.next_stream(place);
    }
  }
  OPKILN_UNROLL
  for (int at = 0; at < kMostStreams * kTileVectors; ++at) {
    simd::store(sums + at * kLanes, totals[at / kTileVectors][at % kTileVectors]);
  }
}

// Only for the widths and groups that GGUF has, which bounds the build's size.
TokenKernel* super_scales_kernel(int bits, int group_size) {
  if (group_size == 16 && bits == 2) return &multiply_token<2, SuperScales<2>>;
  if (group_size == 16 && bits == 3) return &multiply_token<3, SuperScales<2>>;
  if (group_size == 32 && bits == 4) return &multiply_token<4, SuperScales<1>>;
  if (group_size == 32 && bits == 5) return &multiply_token<5, SuperScales<1>>;
  if (group_size == 16 && bits == 6) return &multiply_token<6, SuperScales<2>>;
  return nullptr;
}

}  // namespace

TokenKernel* int8_token_kernel(const PackedMatrix& weights) {
  const PackedWeight& stored = weights.stored;
  if (weights.has_plain_scales && weights.step_shift == 0) {
    return visit_bits(weights.bits, [](auto bits) { return &multiply_token<bits(), PlainScales>; });
  }
  const bool is_like_gguf = stored.super_scales != nullptr &&
                            stored.super_dtype == DType::kFloat16 && stored.zeros == nullptr &&
                            stored.groups == weights.steps();
  return is_like_gguf ? super_scales_kernel(weights.bits, stored.group_size) : nullptr;
}

}  // namespace opkiln::quant::OPKILN_SIMD
