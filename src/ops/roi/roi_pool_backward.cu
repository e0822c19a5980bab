// A warp owns a band of one plane, in shared memory, and adds in the bins whose maxima lie there.
// Its lanes take neighbouring bins, so their loads coalesce. Lanes that name the same pixel add in
// rounds, which keeps each sum in the order of `grad_output` with no float atomics.
#include "ops/roi/roi_backward.cuh"

namespace opkiln::ops {
namespace {

using cuda::kAllLanes;
using cuda::kWarpSize;

// A block's warps take the same band of different channels, and share the search for its RoIs.
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// Some of a RoI's bins, counted along its rows.
struct Run {
  int roi;
  Range bins;
};

// The rows of bins that touch `rows` of pixels.
template <class Real>
__device__ Range bins_touching(const Plan<Real>& plan, int roi, int image, Range rows) {
  const Range extent = plan.extents[roi].rows;
  if (plan.rois[roi].image != image || extent.begin >= rows.end || extent.end <= rows.begin) {
    return {0, 0};
  }
  const RoiAxis<Real> axis = plan.rois[roi].y;
  Range bins = bins_near(axis, plan.settings.pooled_height, rows);
  while (bins.begin < bins.end && window_of(axis, bins.begin).end <= rows.begin) ++bins.begin;
  while (bins.begin < bins.end && window_of(axis, bins.end - 1).begin >= rows.end) --bins.end;
  return {bins.begin * plan.settings.pooled_width, bins.end * plan.settings.pooled_width};
}

// Lists the threads' runs that are not empty, in order, and returns their count.
__device__ int list_runs(Run own, Run* runs) {
  __shared__ int counts[kWarps];
  const int warp = threadIdx.x / kWarpSize;
  const bool exists = own.bins.begin < own.bins.end;
  const uint32_t lanes = __ballot_sync(kAllLanes, exists);
  if (lane_index() == 0) counts[warp] = __popc(lanes);
  __syncthreads();
  int slot = __popc(lanes & ((1U << lane_index()) - 1));
  int count = 0;
  for (int other = 0; other < kWarps; ++other) {
    if (other < warp) slot += counts[other];
    count += counts[other];
  }
  if (exists) runs[slot] = own;
  __syncthreads();
  return count;
}

template <class Real>
__device__ void add_in_rounds(Real* sums, uint32_t pixel, Real gradient, bool takes_part) {
  if (!__any_sync(kAllLanes, takes_part)) return;
  const uint32_t ahead =
      __match_any_sync(kAllLanes, takes_part ? pixel : ~0U) & ((1U << lane_index()) - 1);
  const int own_round = takes_part ? __popc(ahead) : -1;
  const int last_round = __reduce_max_sync(kAllLanes, own_round);
  for (int round = 0; round <= last_round; ++round) {
    if (round == own_round) sums[pixel] += gradient;
    __syncwarp();
  }
}

// Consecutive pixels of one plane.
template <class Real>
struct Band {
  Real* sums;
  uint32_t first;
  uint32_t size;
};

// `gradients` and `argmax` start at the band's channel of the first RoI.
template <class T, class Real>
__device__ void add_runs(const Run* runs, int count, const T* gradients, const int32_t* argmax,
                         int64_t roi_stride, Band<Real> band) {
  constexpr int kLoads = 6;  // In flight together.
  int next = 0;
  int done = 0;  // Of that run's bins.
  while (next < count) {
    int32_t maxima[kLoads];
    T loaded[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const Run run = runs[min(next, count - 1)];
      const int bin = run.bins.begin + done + lane_index();
      const bool exists = next < count && bin < run.bins.end;
      maxima[k] = exists ? argmax[run.roi * roi_stride + bin] : -1;
      loaded[k] = exists ? gradients[run.roi * roi_stride + bin] : T{};
      done += kWarpSize;
      if (run.bins.begin + done >= run.bins.end) done = 0, ++next;
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const uint32_t pixel = static_cast<uint32_t>(maxima[k]) - band.first;
      add_in_rounds<Real>(band.sums, pixel, loaded[k], pixel < band.size);
    }
  }
}

template <class T, class Real>
__global__ void __launch_bounds__(kThreads)
    scatter_maxima(Plan<Real> plan, const T* __restrict__ gradients,
                   const int32_t* __restrict__ argmax, T* __restrict__ grad_input, int band_size,
                   int64_t blocks) {
  extern __shared__ double all_sums[];
  __shared__ Run runs[kThreads];
  const int warp = threadIdx.x / kWarpSize;
  const int width = plan.settings.width;
  const int pixels = plan.settings.height * width;
  const int64_t bins = plan.settings.pooled_height * plan.settings.pooled_width;
  const auto bands = static_cast<int>(ceil_div(pixels, band_size));
  const auto groups = static_cast<int>(ceil_div(plan.channels, kWarps));
  Real* sums = reinterpret_cast<Real*>(all_sums) + warp * band_size;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const auto image = static_cast<int>(block / bands / groups);
    const int channel = static_cast<int>(block / bands % groups) * kWarps + warp;
    const int first = static_cast<int>(block % bands) * band_size;
    const int size = min(pixels - first, band_size);
    const Range rows = {first / width, (first + size - 1) / width + 1};
    for (int pixel = lane_index(); pixel < size; pixel += kWarpSize) sums[pixel] = 0;

    const ImageRows span = plan.images[image];
    for (int start = plan.count - span.from_end; start < span.end; start += kThreads) {
      const int roi = start + threadIdx.x;
      const Range touching = roi < span.end ? bins_touching(plan, roi, image, rows) : Range{};
      const int count = list_runs({roi, touching}, runs);
      if (channel >= plan.channels) continue;
      add_runs(runs, count, gradients + channel * bins, argmax + channel * bins,
               plan.channels * bins,
               Band<Real>{sums, static_cast<uint32_t>(first), static_cast<uint32_t>(size)});
    }

    if (channel >= plan.channels) continue;
    T* target = grad_input + (int64_t{image} * plan.channels + channel) * pixels + first;
    for (int pixel = lane_index(); pixel < size; pixel += kWarpSize) target[pixel] = T(sums[pixel]);
  }
}

Status roi_pool_backward_cuda(const RoiPoolArgs& args, Context& context) {
  const TensorView& grad_input = args.features;
  if (grad_input.numel() == 0) return Status::success();
  return visit_real(grad_input.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Real = RealFor<T>;
    Plan<Real> plan{};
    OPKILN_TRY(start_plan(args, plan, context));
    // A bin is read for each band that it touches, so bands are as long as still fills the GPU.
    constexpr int64_t kWantedWarps = 4096;
    int band_size = 8192 / sizeof(Real);
    while (band_size > 64 && grad_input.numel() < kWantedWarps * band_size) band_size /= 2;
    const int64_t blocks = grad_input.size(0) * ceil_div(grad_input.size(1), kWarps) *
                           ceil_div(grad_input.size(2) * grad_input.size(3), band_size);
    const auto shared_bytes = static_cast<int>(kWarps * band_size * sizeof(Real));
    return cuda::launch(context, {cuda::blocks_for(blocks, 1), kThreads, shared_bytes},
                        scatter_maxima<T, Real>, plan, args.pooled.as<const T>(),
                        args.argmax.as<const int32_t>(), grad_input.as<T>(), band_size, blocks);
  });
}

}  // namespace

OPKILN_KERNELS(_roi_pool_backward, RoiPoolArgs) {
  op.kernel(Device::kCuda, roi_pool_backward_cuda);
}

}  // namespace opkiln::ops
