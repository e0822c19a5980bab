// The gradients of the three ops that take means are gathered, not scattered. A warp owns a tile of
// 8 x 8 pixels in 32 channels, one for each lane, and adds in the RoIs that touch it in the order
// of their rows. So there are no float atomics, each element is written once, and the only scratch
// is a few words for each RoI.
#include "ops/roi/roi_backward.cuh"

namespace opkiln::ops {
namespace {

using cuda::kAllLanes;
using cuda::kWarpSize;

constexpr int kSide = 8;
constexpr int kHalfWarp = kWarpSize / 2;

// The tiles of a block lie side by side, so they share cache lines of both gradients.
template <class Real>
constexpr int kWarps = 16 / sizeof(Real);

struct Tile {
  int image;
  int channel;  // The lane's own.
  int y;
  int x;
};

__device__ int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

__device__ bool meets(Range range, int first) {
  return max(range.begin, first) < min(range.end, first + kSide);
}

template <class Real>
using Weights = PixelWeights<Real, kSide>;

template <class Real>
__device__ bool any_weight(const Weights<Real>& weights) {
  bool any = false;
  for (const Real weight : weights.values) any |= weight != 0;
  return any;
}

template <class Real>
__device__ Weights<Real> weights_of_lane(Weights<Real> weights, int lane) {
  for (Real& weight : weights.values) weight = __shfl_sync(kAllLanes, weight, lane);
  return weights;
}

// A zero weight is skipped, here and below: times an infinite gradient, it would put NaN in pixels
// that the bin never read.
template <class Real>
__device__ void add_scaled(Real (&sums)[kSide], const Weights<Real>& weights, Real gradient) {
  for (int x = 0; x < kSide; ++x) {
    if (weights.values[x] != 0) sums[x] += weights.values[x] * gradient;
  }
}

template <class Real>
__device__ void add_outer_product(Real (&sums)[kSide][kSide], const Weights<Real>& rows,
                                  const Real (&line)[kSide]) {
#pragma unroll
  for (int y = 0; y < kSide; ++y) {
    if (rows.values[y] == 0) continue;
    for (int x = 0; x < kSide; ++x) sums[y][x] += rows.values[y] * line[x];
  }
}

// A lane's part in finding the bins that touch a tile: half the warp tries rows of bins, and half
// tries columns.
template <class Real>
struct Probe {
  RoiAxis<Real> axis;
  int bin;
  int first_pixel;
  bool exists;
};

// Calls body(probe, index of the first bin) for each block of 16 x 16 bins near the tile.
template <class Real, class Body>
__device__ void for_each_probe(const RoiSettings<Real>& settings, const Roi<Real>& roi, Tile tile,
                               const Body& body) {
  const auto near = [](RoiAxis<Real> axis, int bins, int first) {
    return bins <= kHalfWarp ? Range{0, bins} : bins_near(axis, bins, {first, first + kSide});
  };
  const Range rows = near(roi.y, settings.pooled_height, tile.y);
  const Range columns = near(roi.x, settings.pooled_width, tile.x);
  const bool tries_rows = lane_index() < kHalfWarp;
  for (int y = rows.begin; y < rows.end; y += kHalfWarp) {
    for (int x = columns.begin; x < columns.end; x += kHalfWarp) {
      const int bin = (tries_rows ? y : x) + lane_index() % kHalfWarp;
      body(Probe<Real>{tries_rows ? roi.y : roi.x, bin, tries_rows ? tile.y : tile.x,
                       bin < (tries_rows ? rows.end : columns.end)},
           y * settings.pooled_width + x);
    }
  }
}

// Lanes read addresses a channel apart, so each load is slow: several go out together.
constexpr int kLoads = 4;

template <class T, class Real>
__device__ void add_aligned(const RoiSettings<Real>& settings, const Roi<Real>& roi, Tile tile,
                            const T* gradients, Real (&sums)[kSide][kSide]) {
  for_each_probe(settings, roi, tile, [&](const Probe<Real>& probe, int first_bin) {
    const auto weights =
        pixel_weights<kSide>(RoiKind::kAlign, probe.axis, probe.bin, probe.first_pixel);
    const uint32_t hits = __ballot_sync(kAllLanes, probe.exists && any_weight(weights));
    const uint32_t columns = hits >> kHalfWarp;
    if (columns == 0) return;
    const int last_column = 31 - __clz(columns);
    for (uint32_t rows = hits & 0xffffU; rows != 0; rows &= rows - 1) {
      const T* row = gradients + first_bin + lowest_bit(rows) * settings.pooled_width;
      Real line[kSide] = {};
      for (int column = lowest_bit(columns); column <= last_column; column += kLoads) {
        Real loaded[kLoads];
        for (int k = 0; k < kLoads; ++k) {
          loaded[k] = column + k <= last_column ? Real(row[column + k]) : Real(0);
        }
#pragma unroll
        for (int k = 0; k < kLoads; ++k) {
          if (column + k > last_column) break;
          add_scaled(line, weights_of_lane(weights, kHalfWarp + column + k), loaded[k]);
        }
      }
      add_outer_product(sums, weights_of_lane(weights, lowest_bit(rows)), line);
    }
  });
}

// Calls body(row) for each RoI that touches the tile, in order.
template <class Real, class Body>
__device__ void for_each_roi(const Plan<Real>& plan, Tile tile, const Body& body) {
  const ImageRows span = plan.images[tile.image];
  constexpr int kRounds = 4;
  for (int first = plan.count - span.from_end; first < span.end; first += kRounds * kWarpSize) {
    // Lane i keeps round i's hits, which lets the rounds' loads be in flight together.
    uint32_t own_hits = 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = first + round * kWarpSize + lane_index();
      const Extent extent = plan.extents[min(row, span.end - 1)];
      const int image = plan.rois[min(row, span.end - 1)].image;
      const uint32_t hits =
          __ballot_sync(kAllLanes, (row < span.end) & (image == tile.image) &
                                       meets(extent.rows, tile.y) & meets(extent.columns, tile.x));
      if (lane_index() == round) own_hits = hits;
    }
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      for (uint32_t hits = __shfl_sync(kAllLanes, own_hits, round); hits != 0; hits &= hits - 1) {
        body(first + round * kWarpSize + lowest_bit(hits));
      }
    }
  }
}

// Much cheaper than the weights, and false only where they are all zero.
template <RoiKind Kind, class Real>
__device__ bool may_touch(RoiAxis<Real> axis, int bin, int first) {
  if (!is_sampled(Kind)) return meets(window_of(axis, bin), first);
  const Real one_end = axis.start + product(Real(bin), axis.bin_size);
  const Real other_end = one_end + axis.bin_size * Real(1.001);  // The excess covers rounding.
  return larger(one_end, other_end) >= Real(first - 1) &&
         smaller(one_end, other_end) <= Real(first + kSide);
}

// In a position-sensitive op each lane has a bin of its own, and most of a RoI's bins miss the
// tile. So the RoIs queue up, a warp's worth at a time, and each lane visits only those it needs.
template <RoiKind Kind, class T, class Real>
__device__ void add_own_bins(const Plan<Real>& plan, Tile tile, const T* gradients,
                             Real (&sums)[kSide][kSide]) {
  const int bin_y = tile.channel / plan.settings.pooled_width % plan.settings.pooled_height;
  const int bin_x = tile.channel % plan.settings.pooled_width;
  int queued = 0;
  int queue = 0;  // Lane i holds entry i.
  uint32_t needed = 0;
  const auto drain = [&] {
    for (; __any_sync(kAllLanes, needed != 0); needed &= needed - 1) {
      const int row = __shfl_sync(kAllLanes, queue, max(lowest_bit(needed), 0));
      if (needed == 0) continue;
      const Roi<Real> roi = plan.rois[row];
      const Real gradient = gradients[int64_t{row} * plan.channels + tile.channel];
      Real line[kSide] = {};
      const auto rows = pixel_weights<kSide>(Kind, roi.y, bin_y, tile.y);
      add_scaled(line, pixel_weights<kSide>(Kind, roi.x, bin_x, tile.x), gradient);
      add_outer_product(sums, rows, line);
    }
    queued = 0;
  };
  for_each_roi(plan, tile, [&](int row) {
    const Roi<Real> roi = plan.rois[row];
    if (may_touch<Kind>(roi.y, bin_y, tile.y) & may_touch<Kind>(roi.x, bin_x, tile.x)) {
      needed |= 1U << queued;
    }
    if (lane_index() == queued) queue = row;
    if (++queued == kWarpSize) drain();
  });
  drain();
}

// Leaves the tile's gradient in `result`.
template <RoiKind Kind, class T, class Real>
__device__ void gather_tile(const Plan<Real>& plan, Tile tile, const T* gradients, Real* result) {
  Real sums[kSide][kSide] = {};
  if constexpr (is_position_sensitive(Kind)) {
    add_own_bins<Kind>(plan, tile, gradients, sums);
  } else {
    const int bins = plan.settings.pooled_height * plan.settings.pooled_width;
    for_each_roi(plan, tile, [&](int row) {
      const Roi<Real> roi = plan.rois[row];
      const int64_t index = int64_t{row} * plan.channels + tile.channel;
      add_aligned(plan.settings, roi, tile, gradients + index * bins, sums);
    });
  }
#pragma unroll
  for (int pixel = 0; pixel < kSide * kSide; ++pixel) {
    result[pixel] = sums[pixel / kSide][pixel % kSide];
  }
}

template <RoiKind Kind, class T, class Real>
__global__ void __launch_bounds__(kWarps<Real>* kWarpSize, 4)
    gather_gradient(Plan<Real> plan, const T* __restrict__ gradients, T* __restrict__ grad_input,
                    int64_t blocks) {
  __shared__ Real staged[kWarps<Real>][kWarpSize][kSide * kSide + 1];
  const int height = plan.settings.height;
  const int width = plan.settings.width;
  const int warp = threadIdx.x / kWarpSize;
  const auto across = static_cast<int>(ceil_div(width, kSide * kWarps<Real>));
  const auto down = static_cast<int>(ceil_div(height, kSide));
  const auto groups = static_cast<int>(ceil_div(plan.channels, kWarpSize));
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t plane = block / (across * down);
    const auto tile_index = static_cast<int>(block - plane * (across * down));
    const int first_channel = static_cast<int>(plane % groups) * kWarpSize;
    const Tile tile{
        static_cast<int>(plane / groups), min(first_channel + lane_index(), plan.channels - 1),
        tile_index / across * kSide, (tile_index % across * kWarps<Real> + warp) * kSide};
    if (tile.x >= width) continue;
    gather_tile<Kind>(plan, tile, gradients, staged[warp][lane_index()]);
    __syncwarp();

    // Lanes now take pixels, so that their stores fill whole sectors.
    const int channels = min(plan.channels - first_channel, kWarpSize);
    for (int pixel = lane_index(); pixel < kSide * kSide; pixel += kWarpSize) {
      const int y = tile.y + pixel / kSide;
      const int x = tile.x + pixel % kSide;
      if (y >= height || x >= width) continue;
      T* target =
          grad_input + ((int64_t{tile.image} * plan.channels + first_channel) * height + y) * width;
#pragma unroll 8
      for (int channel = 0; channel < channels; ++channel, target += height * width) {
        target[x] = T(staged[warp][channel][pixel]);
      }
    }
    __syncwarp();
  }
}

template <RoiKind Kind>
Status backward_cuda(const RoiArgsOf<Kind>& args, Context& context) {
  const TensorView& grad_input = args.features;
  const TensorView& gradients = args.pooled;
  if (grad_input.numel() == 0) return Status::success();
  return visit_real(grad_input.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Real = RealFor<T>;
    Plan<Real> plan{};
    OPKILN_TRY(start_plan(args, plan, context));
    const int64_t blocks = grad_input.size(0) * ceil_div(grad_input.size(1), kWarpSize) *
                           ceil_div(grad_input.size(2), kSide) *
                           ceil_div(grad_input.size(3), kSide * kWarps<Real>);
    return cuda::launch(context, {cuda::blocks_for(blocks, 1), kWarps<Real> * kWarpSize},
                        gather_gradient<Kind, T, Real>, plan, gradients.as<const T>(),
                        grad_input.as<T>(), blocks);
  });
}

}  // namespace

OPKILN_KERNELS(_roi_align_backward, RoiAlignArgs) { op.kernel(Device::kCuda, backward_cuda); }
OPKILN_KERNELS(_ps_roi_align_backward, PsRoiAlignArgs) { op.kernel(Device::kCuda, backward_cuda); }
OPKILN_KERNELS(_ps_roi_pool_backward, PsRoiPoolArgs) { op.kernel(Device::kCuda, backward_cuda); }

}  // namespace opkiln::ops
