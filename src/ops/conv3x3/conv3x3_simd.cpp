// A tile of 4 x 4 results takes 36 products for each pair of channels, where a direct sum takes
// 144. The weights are transformed again for each block of tiles, while they are in the cache: that
// is cheaper than reading four times as many.
#include "ops/conv3x3/conv3x3.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/strip_gemm.h"
#include "kernels/cpu/transpose.h"
#include "ops/conv3x3/winograd.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

namespace strip = cpu::OPKILN_SIMD::strip;
using cpu::OPKILN_SIMD::copy_transposed;
using simd::F32;
using simd::kLanes;
using strip::kWidth;

constexpr int kPanel = Conv3x3Args::kPanel;
constexpr int kPoints = 36;
// A strip's weights for a span of channels, and its sums for a block, share the L2 cache.
constexpr int kSpan = 64;
constexpr int kMostBlockTiles = 72;
// What is turned channels-last at once: a line of channels, for tiles that lie side by side.
constexpr int kLine = 16;
constexpr int kMostRunTiles = 12;
// One more line after each point's values, or all 36 would compete for the same sets.
constexpr int64_t kWeightPitch = kSpan * kWidth + kLine;

struct Run {
  int64_t image;
  int64_t top;  // Of the results.
  int64_t left;
  int64_t first;  // In its block.
  int64_t tiles;
};

class Convolution {
 public:
  explicit Convolution(const Conv3x3Args& args)
      : args_(args),
        channels_(args.x.size(1)),
        outputs_(args.y.size(1)),
        height_(args.x.size(2)),
        width_(args.x.size(3)),
        tiles_down_(ceil_div(height_, 4)),
        tiles_across_(ceil_div(width_, 4)),
        tiles_(args.x.size(0) * tiles_down_ * tiles_across_),
        spans_(ceil_div(channels_, kSpan)),
        strips_(ceil_div(outputs_, kWidth)) {}

  // In waves of a block for each thread, so that the transformed inputs stay in the last cache.
  Status run(Context& context) {
    const int threads = context.threads();
    block_ = cpu::tokens_per_task(tiles_, kMostBlockTiles, strip::kRows, strips_, threads);
    const int64_t blocks = ceil_div(tiles_, block_);
    const int64_t span_floats = kPoints * input_pitch();
    const int64_t room = cpu::worker_pitch<float>(kPoints * (kWeightPitch + sum_pitch()));
    float* inputs = nullptr;
    float* workspaces = nullptr;
    OPKILN_TRY(context.scratch(inputs, std::min<int64_t>(threads, blocks) * spans_ * span_floats));
    OPKILN_TRY(context.scratch(workspaces, threads * room));
    for (int64_t first = 0; first < blocks; first += threads) {
      const int64_t wave = std::min<int64_t>(threads, blocks - first);
      context.parallel_for(wave * spans_, [&](int64_t task, int /*worker*/) {
        transform_inputs(first + task / spans_, task % spans_ * kSpan, inputs + task * span_floats);
      });
      context.parallel_for(wave * strips_, [&](int64_t task, int worker) {
        compute_strip(first + task / strips_, task % strips_ * kWidth,
                      inputs + task / strips_ * spans_ * span_floats, workspaces + worker * room);
      });
    }
    return Status::success();
  }

 private:
  int64_t input_pitch() const { return block_ * kSpan + kLine; }
  int64_t sum_pitch() const { return block_ * kWidth + kLine; }
  int64_t tiles_in(int64_t block) const { return std::min(block_, tiles_ - block * block_); }

  template <class Body>
  void for_each_run(int64_t block, const Body& body) const {
    for (int64_t done = 0; done < tiles_in(block);) {
      const int64_t row = (block * block_ + done) / tiles_across_;
      const int64_t column = (block * block_ + done) % tiles_across_;
      const int64_t count =
          std::min({tiles_in(block) - done, tiles_across_ - column, int64_t{kMostRunTiles}});
      body(Run{row / tiles_down_, row % tiles_down_ * 4, column * 4, done, count});
      done += count;
    }
  }

  // Writes [point][tile][channel] for a span of channels.
  void transform_inputs(int64_t block, int64_t first_channel, float* target) const {
    for (int64_t line = 0; line < std::min<int64_t>(kSpan, channels_ - first_channel);
         line += kLine) {
      for_each_run(block, [&](const Run& run) {
        transform_run(run, first_channel + line, target + run.first * kSpan + line);
      });
    }
    // The product takes whole groups of rows.
    const int64_t tiles = tiles_in(block);
    for (int point = 0; point < kPoints; ++point) {
      float* rows = target + point * input_pitch();
      std::fill(rows + tiles * kSpan, rows + round_up(tiles, strip::kRows) * kSpan, 0.0F);
    }
  }

  void transform_run(const Run& run, int64_t channel, float* target) const {
    alignas(64) float patch[6][4 * kMostRunTiles + 2][kLine];
    const int64_t channels = std::min<int64_t>(kLine, channels_ - channel);
    const int64_t columns = 4 * run.tiles + 2;
    const int64_t begin = run.left == 0 ? 1 : 0;
    const int64_t end = std::min(columns, width_ - run.left + 1);
    const float* plane = args_.x.as<float>() + (run.image * channels_ + channel) * height_ * width_;
    for (int row = 0; row < 6; ++row) {
      const int64_t y = run.top + row - 1;
      const bool is_inside = y >= 0 && y < height_;
      if (!is_inside || begin > 0 || end < columns || channels < kLine) {
        std::memset(patch[row], 0, columns * sizeof(patch[0][0]));
      }
      if (!is_inside) continue;
      copy_transposed(plane + y * width_ + run.left + begin - 1, height_ * width_,
                      patch[row][begin], kLine, channels, end - begin);
    }
    const int64_t pitch = input_pitch();
    for (int64_t tile = 0; tile < run.tiles; ++tile) {
      for (int lane = 0; lane < kLine; lane += kLanes) {
        winograd::transform<winograd::Inputs>(
            [&](int row, int column) { return simd::load(patch[row][4 * tile + column] + lane); },
            [&](int row, int column, F32 value) {
              simd::store(target + (6 * row + column) * pitch + tile * kSpan + lane, value);
            });
      }
    }
  }

  // Writes [point][channel][output]. Outputs past the last panel repeat it.
  void transform_weights(int64_t first_output, int64_t first_channel, int64_t depth,
                         float* target) const {
    for (int64_t channel = 0; channel < depth; ++channel) {
      for (int lane = 0; lane < kWidth; lane += kLanes) {
        const int64_t panel = std::min((first_output + lane) / kPanel, args_.weight.size(0) - 1);
        const float* taps = args_.weight.as<float>() +
                            (panel * channels_ + first_channel + channel) * 9 * kPanel +
                            lane % kPanel;
        winograd::transform<winograd::Filter>(
            [&](int row, int column) { return simd::load(taps + (3 * row + column) * kPanel); },
            [&](int row, int column, F32 value) {
              simd::store(target + (6 * row + column) * kWeightPitch + channel * kWidth + lane,
                          value);
            });
      }
    }
  }

  void compute_strip(int64_t block, int64_t first_output, const float* inputs,
                     float* weights) const {
    float* sums = weights + kPoints * kWeightPitch;
    std::fill_n(sums, kPoints * sum_pitch(), 0.0F);
    for (int64_t channel = 0; channel < channels_; channel += kSpan) {
      const int64_t depth = std::min<int64_t>(kSpan, channels_ - channel);
      transform_weights(first_output, channel, depth, weights);
      for (int point = 0; point < kPoints; ++point, inputs += input_pitch()) {
        strip::multiply(inputs, kSpan, tiles_in(block), weights + point * kWeightPitch, depth,
                        sums + point * sum_pitch());
      }
    }
    for_each_run(block,
                 [&](const Run& run) { store_run(run, first_output, sums + run.first * kWidth); });
  }

  void store_run(const Run& run, int64_t first_output, const float* sums) const {
    alignas(64) float patch[4][4 * kMostRunTiles][kWidth];
    const int64_t outputs = std::min<int64_t>(kWidth, outputs_ - first_output);
    float biases[kWidth] = {};
    std::copy_n(args_.bias.as<float>() + first_output, outputs, biases);
    const F32 least = simd::splat(args_.relu ? 0 : -std::numeric_limits<float>::infinity());
    const int64_t pitch = sum_pitch();
    for (int64_t tile = 0; tile < run.tiles; ++tile) {
      for (int lane = 0; lane < kWidth; lane += kLanes) {
        winograd::transform<winograd::Results>(
            [&](int row, int column) {
              return simd::load(sums + (6 * row + column) * pitch + tile * kWidth + lane);
            },
            [&](int row, int column, F32 value) {
              simd::store(patch[row][4 * tile + column] + lane,
                          simd::max(least, value + simd::load(biases + lane)));
            });
      }
    }
    float* plane = args_.y.as<float>() + (run.image * outputs_ + first_output) * height_ * width_;
    for (int64_t row = 0; row < std::min<int64_t>(4, height_ - run.top); ++row) {
      copy_transposed(patch[row][0], kWidth, plane + (run.top + row) * width_ + run.left,
                      height_ * width_, std::min(4 * run.tiles, width_ - run.left), outputs);
    }
  }

  const Conv3x3Args& args_;
  int64_t channels_;
  int64_t outputs_;
  int64_t height_;
  int64_t width_;
  int64_t tiles_down_;
  int64_t tiles_across_;
  int64_t tiles_;
  int64_t spans_;
  int64_t strips_;
  int64_t block_ = 0;  // In tiles.
};

}  // namespace

Status conv3x3(const Conv3x3Args& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  return Convolution(args).run(context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
