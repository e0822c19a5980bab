// Chooses each group's scale and offset for the least squared error. For each of several starting
// grids, it rounds to that grid and fits the grid to those codes by least squares; the best fit
// wins. It has no SIMD versions, so that every processor writes the same weights.
#include <algorithm>
#include <array>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <optional>

#include "kernels/cpu/blocking.h"
#include "opkiln/op.h"
#include "opkiln/packed_weight.h"
#include "ops/pack/nearest_level.h"

namespace opkiln::ops {
namespace {

struct QuantizeArgs {
  TensorView w;
  int64_t bits = 0;
  int64_t group_size = 0;
  bool symmetric = true;
  DType precision = DType::kFloat16;
  std::optional<TensorView> levels;
  TensorView codes;
  TensorView scales;
  TensorView offsets;
};

constexpr int kLanes = sizeof(Floats) / sizeof(float);

// One group of four rows, a row in each lane, scaled so that its largest magnitude is about 1.
// A value is about scale * level + offset, where a level is a code less 2^(bits - 1).
class GroupSearch {
 public:
  GroupSearch(const Floats* values, int64_t count, int bits)
      : values_(values),
        count_(count),
        lowest_(static_cast<float>(-(1 << (bits - 1)))),
        highest_(-lowest_ - 1) {}

  // The scale's sign lets the value of largest magnitude take the longer, negative side.
  void search_symmetric() {
    const Floats peak = find_peak();
    for (const float reach : reaches()) try_scale(peak / (lowest_ * reach));
    if (highest_ > 0) {
      for (const float reach : {0.95F, 1.0F, 1.05F}) try_scale(peak / (highest_ * reach));
    }
    try_scale(scale);
  }

  // The peak goes near either end of the table. FP4's last gap is so wide that the level before
  // it, at two thirds, is often the better place.
  void search_table(const NearestLevel& table) {
    const auto nearest = [&](Floats steps) { return table.near_level(steps); };
    const Floats peak = find_peak();
    for (const float end : {table.lowest(), table.highest()}) {
      if (end == 0) continue;
      for (const float reach :
           {1.0F, 1.04F, 1.08F, 1.13F, 1.2F, 0.96F, 0.92F, 0.87F, 0.8F, 0.67F}) {
        try_scale(peak / (end * reach), nearest);
      }
      if (table.is_symmetric()) break;
    }
    try_scale(scale, nearest);
  }

  void search_asymmetric() {
    Floats low = values_[0];
    Floats high = values_[0];
    for (int64_t k = 0; k < count_; ++k) {
      low = values_[k] < low ? values_[k] : low;
      high = values_[k] > high ? values_[k] : high;
    }
    offset = low;
    for (const float reach : reaches()) {
      const Floats step = (high - low) / ((highest_ - lowest_) * reach);
      try_grid(step, low - step * lowest_);
      try_grid(step, high - step * highest_);
      try_grid(step, (low + high + step) / 2);
    }
    try_grid(scale, offset);
    try_grid(scale, offset);
  }

  // At one bit the levels are -1 and 0, so plus or minus the mean magnitude needs an offset.
  void search_signs() {
    for (int64_t k = 0; k < count_; ++k) offset += values_[k] < 0 ? -values_[k] : values_[k];
    offset /= static_cast<float>(count_);
    scale = 2 * offset;
  }

  Floats level(Floats value, Floats inverse, Floats from) const {
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves no bits for a fraction.
    Floats steps = (value - from) * inverse;
    steps = steps > lowest_ ? steps : lowest_ - Floats{};
    steps = steps < highest_ ? steps : highest_ - Floats{};
    return (steps + kRounder) - kRounder;
  }

  static Floats invert(Floats step) { return step != 0 ? 1 / step : Floats{}; }

  Floats scale = {};
  Floats offset = {};

 private:
  // How far past the grid's end the extreme values are put. Fewer levels call for more clipping.
  std::array<float, 16> reaches() const {
    const float stride = std::max(0.14F / -lowest_, 0.002F) * (count_ > 64 ? 1.5F : 1.0F);
    std::array<float, 16> all{};
    for (size_t index = 0; index < all.size(); ++index) {
      const int steps = index < 11 ? static_cast<int>(index) : 10 - static_cast<int>(index);
      all[index] = 1 + stride * static_cast<float>(steps);
    }
    return all;
  }

  Floats find_peak() const {
    Floats peak = {};
    for (int64_t k = 0; k < count_; ++k) {
      peak = values_[k] * values_[k] > peak * peak ? values_[k] : peak;
    }
    return peak;
  }

  void try_scale(Floats start) {
    try_scale(start, [this](Floats steps) { return level(steps, 1 - Floats{}, Floats{}); });
  }

  template <class Nearest>
  void try_scale(Floats start, const Nearest& nearest) {
    const Floats inverse = invert(start);
    Floats cross = {};
    Floats squares = {};
    Floats error = {};
    for (int64_t k = 0; k < count_; ++k) {
      const Floats q = nearest(values_[k] * inverse);
      const Floats miss = values_[k] - q * start;
      cross += q * miss;
      squares += q * q;
      error += miss * miss;
    }
    const Floats change = cross * invert(squares);
    keep_if_better(error - change * cross, start + change, Floats{});
  }

  // Fitting what the starting grid misses, not the values, keeps small errors from cancelling.
  void try_grid(Floats start, Floats from) {
    const Floats inverse = invert(start);
    Floats levels = {};
    Floats misses = {};
    Floats cross = {};
    Floats squares = {};
    Floats error = {};
    for (int64_t k = 0; k < count_; ++k) {
      const Floats q = level(values_[k], inverse, from);
      const Floats miss = values_[k] - from - q * start;
      levels += q;
      misses += miss;
      cross += q * miss;
      squares += q * q;
      error += miss * miss;
    }
    const float share = 1 / static_cast<float>(count_);
    const Floats spread = squares - levels * levels * share;
    const Floats covariance = cross - levels * misses * share;
    const Floats change = spread > 0.25F ? covariance / spread : Floats{};
    keep_if_better(error - misses * misses * share - change * covariance, start + change,
                   from + (misses - change * levels) * share);
  }

  // Rounding noise must not break a tie: the first grid is the one that float16 stores exactly
  // when the values are already on it.
  void keep_if_better(Floats error, Floats new_scale, Floats new_offset) {
    const auto better = error + 0x1p-26F * static_cast<float>(count_) < least_error_;
    least_error_ = better ? error : least_error_;
    scale = better ? new_scale : scale;
    offset = better ? new_offset : offset;
  }

  const Floats* values_;
  int64_t count_;
  float lowest_;
  float highest_;
  Floats least_error_ = FLT_MAX - Floats{};
};

// Quantizes one group of up to four rows. Returns whether all were finite.
template <class T>
bool quantize_group(const QuantizeArgs& args, const NearestLevel* table, int64_t first_row,
                    int64_t group, Floats* values) {
  const int64_t columns = args.w.size(1);
  const int64_t first = group * args.group_size;
  const int64_t count = std::min(args.group_size, columns - first);
  const int64_t rows = std::min<int64_t>(kLanes, args.w.size(0) - first_row);
  Floats units = {};
  std::fill_n(values, count, Floats{});
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = args.w.as<T>() + (first_row + row) * columns + first;
    uint32_t peak = bit_cast<uint32_t>(FLT_MIN);
    for (int64_t k = 0; k < count; ++k) {
      const float value = source[k];
      values[k][row] = value;
      peak = std::max(peak, bit_cast<uint32_t>(value) & 0x7fffffffU);
    }
    if (!(bit_cast<float>(peak) <= 0x1p126F)) return false;
    units[row] = bit_cast<float>(peak & 0x7f800000U);  // A power of two, so scaling is exact.
  }
  const Floats per_unit = GroupSearch::invert(units);
  for (int64_t k = 0; k < count; ++k) values[k] *= per_unit;

  GroupSearch search(values, count, static_cast<int>(args.bits));
  if (table != nullptr) {
    search.search_table(*table);
  } else if (!args.symmetric) {
    search.search_asymmetric();
  } else if (args.bits == 1) {
    search.search_signs();
  } else {
    search.search_symmetric();
  }

  // The codes are chosen for the grid as it is stored.
  const auto stored = [&](const TensorView& target, Floats fitted) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t at = (first_row + row) * target.size(1) + group;
      store_float(target.data, target.dtype, at, fitted[row] * units[row]);
      fitted[row] = load_float(target.data, target.dtype, at) * per_unit[row];
    }
    return fitted;
  };
  const Floats inverse = GroupSearch::invert(stored(args.scales, search.scale));
  const Floats offset = stored(args.offsets, search.offset);
  const auto centre = static_cast<float>(1 << (args.bits - 1));
  uint8_t* codes = args.codes.as<uint8_t>() + first_row * columns + first;
  for (int64_t k = 0; k < count; ++k) {
    const Floats code = table != nullptr ? table->code(values[k] * inverse)
                                         : search.level(values[k], inverse, offset) + centre;
    for (int64_t row = 0; row < rows; ++row)
      codes[row * columns + k] = static_cast<uint8_t>(code[row]);
  }
  return true;
}

Status quantize(const QuantizeArgs& args, Context& context) {
  OPKILN_TRY(quant::check_group_size(args.group_size));
  std::optional<NearestLevel> table;
  if (args.levels) {
    OPKILN_REQUIRE(args.bits == 4 && args.symmetric, "levels are for 4 bits with no offsets");
    OPKILN_TRY(NearestLevel::check(args.levels->as<float>()));
    table.emplace(args.levels->as<float>());
  }
  const int64_t longest = std::min(args.group_size, args.w.size(1));
  const int64_t pitch = cpu::worker_pitch<Floats>(round_up(longest, 4));
  Floats* buffers = nullptr;
  OPKILN_TRY(context.scratch(buffers, pitch * context.threads()));
  const auto run =
      visit_float(args.w.dtype, [](auto zero) { return &quantize_group<decltype(zero)>; });
  std::atomic<bool> finite{true};
  context.parallel_for(ceil_div(args.w.size(0), kLanes), [&](int64_t block, int worker) {
    for (int64_t group = 0; group < args.scales.size(1) && finite; ++group) {
      if (!run(args, table ? &*table : nullptr, block * kLanes, group, buffers + worker * pitch))
        finite = false;
    }
  });
  OPKILN_REQUIRE(finite, "w must be finite and below 2^126, but it holds NaN, infinity or more");
  return Status::success();
}

}  // namespace

OPKILN_OP(_quantize, QuantizeArgs) {
  constexpr const char* kPerGroup = "[N, ceil_div(K, group_size)]";
  op.doc("Finds the codes, scales and offsets of least squared error.");
  op.input(&QuantizeArgs::w, "w", "[N, K]", kFloats, "The weight.");
  op.scalar(&QuantizeArgs::bits, "bits", "The width of a code.").range(1, 8);
  op.scalar(&QuantizeArgs::group_size, "group_size", "Columns that share a scale.")
      .range(16, quant::kMaxFeatures);
  op.scalar(&QuantizeArgs::symmetric, "symmetric", "Whether offsets are zero, above one bit.");
  op.dtype(&QuantizeArgs::precision, "precision", kFloats, "The dtype of scales and offsets.");
  op.input(&QuantizeArgs::levels, "levels", "[16]", DType::kFloat32, "What the codes stand for.")
      .defaults_to("None");
  op.output(&QuantizeArgs::codes, "codes", "[N, K]", DType::kUInt8, "One code in each byte.");
  op.output(&QuantizeArgs::scales, "scales", kPerGroup, dtype_of("precision"),
            "Each group's scale.");
  op.output(&QuantizeArgs::offsets, "offsets", kPerGroup, dtype_of("precision"),
            "Each group's offset.");
  op.kernel(Device::kCpu, quantize);
}

}  // namespace opkiln::ops
