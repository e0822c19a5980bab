// In roi_align and roi_pool, a thread shares one bin's geometry among a packet of channels. They
// are fastest from channels-last, where a warp takes whole cache lines; in NCHW each load wastes
// most of its line. So other layouts are transposed first, when there are enough RoIs to repay it.
#include "opkiln/cuda.cuh"
#include "ops/roi/roi.h"

namespace opkiln::ops {
namespace {

constexpr int kThreads = 256;

// A thread for each output, for any layout.
template <RoiKind Kind, class T>
__global__ void __launch_bounds__(kThreads)
    pool_elements(TensorView features, RoiList<RealFor<T>> rois, T* output, int32_t* argmax) {
  rois.settings.kind = Kind;
  const int width = rois.settings.pooled_width;
  const int bins = rois.settings.pooled_height * width;
  const int bins_per_channel = is_position_sensitive(Kind) ? 1 : bins;
  const int64_t channels = features.sizes[1];
  const int64_t per_channel = int64_t{rois.count} * bins_per_channel;
  // Channels go one after another, so that each is fetched from memory once.
  for (int channel = blockIdx.y; channel < channels; channel += gridDim.y) {
    for (int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x; item < per_channel;
         item += int64_t{gridDim.x} * kThreads) {
      const int64_t row = item / bins_per_channel;
      const auto own_bin = static_cast<int>(item - row * bins_per_channel);
      const int bin = is_position_sensitive(Kind) ? channel % bins : own_bin;
      auto roi = rois[row];
      const auto plane = plane_of<T>(features, roi.image, channel);
      const auto result = pool_bin(Kind, plane, roi, bin / width, bin % width);
      const int64_t index = (row * channels + channel) * bins_per_channel + own_bin;
      output[index] = T(result.value);
      if (Kind == RoiKind::kPool) argmax[index] = result.index;
    }
  }
}

constexpr int kPacket = 4;

// Neighbouring channels of one pixel.
template <class T>
struct alignas(kPacket * sizeof(T)) Packet {
  T values[kPacket];
};

__device__ Packet<float> operator*(Packet<float> a, float factor) {
  for (float& value : a.values) value *= factor;
  return a;
}

__device__ Packet<float> operator+(Packet<float> a, Packet<float> b) {
  for (int i = 0; i < kPacket; ++i) a.values[i] += b.values[i];
  return a;
}

// Some channels of every image, channels-last. Strides count packets.
template <class T>
struct PacketPlanes {
  const Packet<T>* first;
  int64_t image_stride;
  int row_stride;
  int column_stride;

  __device__ Packet<float> operator()(int y, int x) const {
    const Packet<T> stored = first[y * row_stride + x * column_stride];
    Packet<float> packet;
    for (int i = 0; i < kPacket; ++i) packet.values[i] = stored.values[i];
    return packet;
  }
};

// A packet's channels in any layout. The last of `channels` stands in for those beyond.
template <class T>
struct StridedPackets {
  StridedPlane<T> plane;
  int64_t channel_stride;
  int channels;

  __device__ Packet<float> operator()(int y, int x) const {
    const T* pixel = plane.first + y * plane.row_stride + x * plane.column_stride;
    Packet<float> packet;
    for (int i = 0; i < kPacket; ++i)
      packet.values[i] = pixel[min(i, channels - 1) * channel_stride];
    return packet;
  }
};

// Which channels a launch covers.
struct ChannelSpan {
  int first;
  int count;
  int total;
};

// A block takes kGroup channels of kBins bins: a 7 x 7 output, or a quarter of a 14 x 14.
constexpr int kGroup = 64;
constexpr int kBins = 49;

// Four passes over those bins, or two for roi_pool, whose threads have fewer loads in flight.
template <RoiKind Kind>
constexpr int kPoolThreads = Kind == RoiKind::kPool ? 416 : 224;

// What a block copies. The copy has span.count channels, padded to whole blocks.
constexpr int kCopyChannels = 32;
constexpr int kCopyPixels = 64;

template <class T>
__global__ void __launch_bounds__(kThreads)
    copy_channels_last(TensorView features, ChannelSpan span, Packet<T>* copy) {
  __shared__ float tile[kCopyChannels][kCopyPixels + 1];
  const auto width = static_cast<int>(features.sizes[3]);
  const int pixels = static_cast<int>(features.sizes[2]) * width;
  const int first_pixel = blockIdx.x * kCopyPixels;
  const int first_channel = blockIdx.y * kCopyChannels;
  const int pixel = min(first_pixel + static_cast<int>(threadIdx.x % kCopyPixels), pixels - 1);
  constexpr int kRowsAtOnce = kThreads / kCopyPixels;
  constexpr int kPacketsInRow = kCopyChannels / kPacket;
  for (int image = blockIdx.z; image < features.sizes[0]; image += gridDim.z) {
#pragma unroll
    for (int step = 0; step < kCopyChannels; step += kRowsAtOnce) {
      const int row = step + threadIdx.x / kCopyPixels;
      const int channel = span.first + min(first_channel + row, span.count - 1);
      tile[row][threadIdx.x % kCopyPixels] =
          plane_of<T>(features, image, channel)(pixel / width, pixel % width);
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kCopyPixels; step += kThreads / kPacketsInRow) {
      const int column = step + threadIdx.x / kPacketsInRow;
      const int part = threadIdx.x % kPacketsInRow;
      if (first_pixel + column >= pixels) break;
      Packet<T> packet;
      for (int i = 0; i < kPacket; ++i) packet.values[i] = T(tile[part * kPacket + i][column]);
      const int64_t at = int64_t{image} * pixels + first_pixel + column;
      copy[(at * gridDim.y + blockIdx.y) * kPacketsInRow + part] = packet;
    }
    __syncthreads();
  }
}

// Two samples each way, as nearly every detector has. Unrolled and with no branch between them,
// the sixteen loads are in flight together.
template <class Plane>
__device__ Packet<float> mean_of_four(Plane plane, Roi<float> roi, int bin_y, int bin_x) {
  roi.y.samples = roi.x.samples = 2;
  Packet<float> sum = {};
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const auto y = sample_at(sample_position(roi.y, bin_y, index / 2), roi.y.size);
    const auto x = sample_at(sample_position(roi.x, bin_x, index % 2), roi.x.size);
    const Packet<float> value = interpolate(plane, y, x);
    for (int i = 0; i < kPacket; ++i) sum.values[i] += y.inside && x.inside ? value.values[i] : 0;
  }
  return sum * 0.25F;
}

template <class Plane>
__device__ Packet<float> packet_maximum(Plane plane, Roi<float> roi, int bin_y, int bin_x,
                                        Packet<int>& argmax) {
  const Range rows = window_of(roi.y, bin_y);
  const Range columns = window_of(roi.x, bin_x);
  Packet<float> best;
  for (float& value : best.values) value = initial_maximum(rows, columns);
  for (int& index : argmax.values) index = -1;
  // Reading the last column again changes nothing, and lets several loads be in flight.
  constexpr int kLoads = 3;
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; x += kLoads) {
      Packet<float> packets[kLoads];
      for (int k = 0; k < kLoads; ++k) packets[k] = plane(y, min(x + k, columns.end - 1));
      for (int k = 0; k < kLoads; ++k) {
        for (int i = 0; i < kPacket; ++i) {
          if (packets[k].values[i] > best.values[i]) {
            best.values[i] = packets[k].values[i];
            argmax.values[i] = y * roi.x.size + x + k;
          }
        }
      }
    }
  }
  return best;
}

template <RoiKind Kind, class Plane>
__device__ Packet<float> pool_packet(Plane plane, Roi<float> roi, int bin, int width,
                                     Packet<int>& argmax) {
  const int bin_y = bin / width;
  const int bin_x = bin % width;
  if (Kind == RoiKind::kPool) return packet_maximum(plane, roi, bin_y, bin_x, argmax);
  if (roi.y.samples == 2 && roi.x.samples == 2) return mean_of_four(plane, roi, bin_y, bin_x);
  return sampled_mean(plane, roi, bin_y, bin_x);
}

// For too few RoIs to repay a copy. A thread takes one bin of a packet of channels.
template <RoiKind Kind, class T>
__global__ void __launch_bounds__(kThreads)
    pool_in_place(TensorView features, RoiList<float> rois, T* output, int32_t* argmax) {
  rois.settings.kind = Kind;
  const int bins = rois.settings.pooled_height * rois.settings.pooled_width;
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  const int row = item / bins;
  const int bin = item % bins;
  if (row >= rois.count) return;
  const Roi<float> roi = rois[row];
  const int first = blockIdx.y * kPacket;
  const StridedPackets<T> plane{plane_of<T>(features, roi.image, first), features.strides[1],
                                static_cast<int>(features.sizes[1]) - first};
  Packet<int> where;
  const auto result = pool_packet<Kind>(plane, roi, bin, rois.settings.pooled_width, where);
  for (int i = 0; i < kPacket && i < plane.channels; ++i) {
    const int64_t index = (row * features.sizes[1] + first + i) * bins + bin;
    output[index] = T(result.values[i]);
    if constexpr (Kind == RoiKind::kPool) argmax[index] = where.values[i];
  }
}

// Blocks are (RoI, group of channels, run of bins). Results pass through shared memory, where they
// take the output's order.
template <RoiKind Kind, class T>
__global__ void __launch_bounds__(kPoolThreads<Kind>, 1024 / kPoolThreads<Kind>)
    pool_packets(PacketPlanes<T> plane, ChannelSpan span, RoiList<float> rois, T* output,
                 int32_t* argmax) {
  constexpr int kBlock = kPoolThreads<Kind>;
  constexpr int kParts = kGroup / kPacket;
  __shared__ float values[kGroup * kBins];
  __shared__ int indices[Kind == RoiKind::kPool ? kGroup * kBins : 1];
  __shared__ Roi<float> shared_roi;
  rois.settings.kind = Kind;
  if (threadIdx.x == 0) shared_roi = rois[blockIdx.x];
  __syncthreads();
  const Roi<float> roi = shared_roi;
  const int width = rois.settings.pooled_width;
  const int bins = rois.settings.pooled_height * width;
  const int first_bin = blockIdx.z * kBins;
  const int own_bins = min(bins - first_bin, kBins);
  const int first_channel = blockIdx.y * kGroup;
  const int own_channels = min(span.count - first_channel, kGroup);
  const int channel = threadIdx.x % kParts * kPacket;
  plane.first += max(roi.image, 0) * plane.image_stride + (first_channel + channel) / kPacket;

  for (int bin = threadIdx.x / kParts; bin < own_bins && channel < own_channels;
       bin += kBlock / kParts) {
    Packet<int> where;
    const Packet<float> result = pool_packet<Kind>(plane, roi, first_bin + bin, width, where);
    for (int i = 0; i < kPacket; ++i) {
      values[(channel + i) * kBins + bin] = result.values[i];
      if constexpr (Kind == RoiKind::kPool) indices[(channel + i) * kBins + bin] = where.values[i];
    }
  }
  __syncthreads();

  const int64_t first =
      (int64_t{blockIdx.x} * span.total + span.first + first_channel) * bins + first_bin;
  for (int item = threadIdx.x; item < own_channels * kBins; item += kBlock) {
    if (item % kBins >= own_bins) continue;
    const int64_t index = first + item / kBins * bins + item % kBins;
    // Streaming stores leave the cache to the features.
    if constexpr (std::is_same_v<T, float>) {
      __stcs(output + index, values[item]);
    } else {
      __stcs(&output[index].bits, T(values[item]).bits);
    }
    if constexpr (Kind == RoiKind::kPool) __stcs(argmax + index, indices[item]);
  }
}

constexpr int kMostBlocksInYOrZ = 65535;

template <RoiKind Kind, class T>
Status launch_packets(const RoiArgs& args, PacketPlanes<T> planes, ChannelSpan span,
                      Context& context) {
  const dim3 blocks(args.rois.size(0), ceil_div(span.count, kGroup), ceil_div(args.bins(), kBins));
  return cuda::launch(context, {blocks, kPoolThreads<Kind>}, pool_packets<Kind, T>, planes, span,
                      RoiList<float>(args), args.pooled.as<T>(), args.argmax.as<int32_t>());
}

template <class T>
bool is_packets_already(const TensorView& features) {
  const int64_t* strides = features.strides;
  const int64_t plane_span = features.size(2) * strides[2] + features.size(3) * strides[3];
  return strides[1] == 1 && plane_span <= INT32_MAX &&
         (features.size(1) | strides[0] | strides[2] | strides[3]) % kPacket == 0 &&
         reinterpret_cast<uintptr_t>(features.data) % sizeof(Packet<T>) == 0;
}

template <RoiKind Kind, class T>
Status pool_through_copy(const RoiArgs& args, Context& context) {
  const TensorView& features = args.features;
  const auto channels = static_cast<int>(features.size(1));
  const int64_t pixels = features.size(2) * features.size(3);
  constexpr int64_t kMostBytes = 128 << 20;  // Fewer, longer launches beat a copy that fits in L2.
  const int64_t step_bytes = features.size(0) * pixels * kCopyChannels * sizeof(T);
  const int64_t steps =
      std::clamp<int64_t>(kMostBytes / step_bytes, 1, ceil_div(channels, kCopyChannels));
  const auto channels_at_once = static_cast<int>(steps * kCopyChannels);
  Packet<T>* copy = nullptr;
  OPKILN_TRY(context.scratch(copy, features.size(0) * pixels * channels_at_once / kPacket));
  for (int first = 0; first < channels; first += channels_at_once) {
    const ChannelSpan span{first, std::min(channels - first, channels_at_once), channels};
    const dim3 blocks(ceil_div(pixels, kCopyPixels), ceil_div(span.count, kCopyChannels),
                      std::min<int64_t>(features.size(0), kMostBlocksInYOrZ));
    OPKILN_TRY(
        cuda::launch(context, {blocks, kThreads}, copy_channels_last<T>, features, span, copy));
    const int packets = blocks.y * kCopyChannels / kPacket;
    const PacketPlanes<T> planes{copy, pixels * packets,
                                 static_cast<int>(features.size(3)) * packets, packets};
    OPKILN_TRY(launch_packets<Kind>(args, planes, span, context));
  }
  return Status::success();
}

template <RoiKind Kind, class T>
Status forward(const RoiArgs& args, Context& context) {
  const TensorView& features = args.features;
  const int64_t channels = features.size(1);
  if (args.pooled.numel() == 0) return Status::success();
  if constexpr (!is_position_sensitive(Kind) && !std::is_same_v<T, double>) {
    // The upper bounds keep the grids, and the offsets within an image, in range.
    const bool suits_packets = channels >= 16 && channels <= 1 << 17 && args.bins() <= 1 << 20 &&
                               args.rois.size(0) * args.bins() <= 1 << 30 && features.numel() > 0 &&
                               features.size(2) * features.size(3) <= 1 << 26;
    if (suits_packets && is_packets_already<T>(features)) {
      const auto packets = [&](int dim) { return features.stride(dim) / kPacket; };
      const PacketPlanes<T> planes{features.as<Packet<T>>(), packets(0),
                                   static_cast<int>(packets(2)), static_cast<int>(packets(3))};
      const auto all = static_cast<int>(channels);
      return launch_packets<Kind>(args, planes, {0, all, all}, context);
    }
    // Where the two ways take the same time on an H100.
    constexpr int kCopiedForOneOutput = Kind == RoiKind::kPool ? 3 : 2;
    if (suits_packets && features.numel() <= kCopiedForOneOutput * args.pooled.numel()) {
      return pool_through_copy<Kind, T>(args, context);
    }
    if (suits_packets) {
      const dim3 blocks(ceil_div(args.rois.size(0) * args.bins(), kThreads),
                        ceil_div(channels, kPacket));
      return cuda::launch(context, {blocks, kThreads}, pool_in_place<Kind, T>, features,
                          RoiList<float>(args), args.pooled.as<T>(), args.argmax.as<int32_t>());
    }
  }
  const dim3 blocks(cuda::blocks_for(args.rois.size(0) * args.bins_per_channel(), kThreads),
                    std::min<int64_t>(channels, kMostBlocksInYOrZ));
  return cuda::launch(context, {blocks, kThreads}, pool_elements<Kind, T>, features,
                      RoiList<RealFor<T>>(args), args.pooled.as<T>(), args.argmax.as<int32_t>());
}

template <RoiKind Kind>
Status forward_cuda(const RoiArgsOf<Kind>& args, Context& context) {
  return visit_real(args.features.dtype,
                    [&](auto zero) { return forward<Kind, decltype(zero)>(args, context); });
}

}  // namespace

OPKILN_KERNELS(roi_align, RoiAlignArgs) { op.kernel(Device::kCuda, forward_cuda); }
OPKILN_KERNELS(roi_pool, RoiPoolArgs) { op.kernel(Device::kCuda, forward_cuda); }
OPKILN_KERNELS(ps_roi_align, PsRoiAlignArgs) { op.kernel(Device::kCuda, forward_cuda); }
OPKILN_KERNELS(ps_roi_pool, PsRoiPoolArgs) { op.kernel(Device::kCuda, forward_cuda); }

}  // namespace opkiln::ops
