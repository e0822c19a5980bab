#include "kernels/cuda/vectors.cuh"
#include "ops/deform_conv2d/cuda/pack.cuh"

namespace opkiln::ops::deform {
namespace {

constexpr int kThreads = 256;

// Two lanes write a sector of 32 bytes, and the warp's sixteen pairs read neighbouring elements.
struct Job {
  Packing packing;
  int pairs = 0;
  int packets = 0;
  cuda::Divisor inner;
  cuda::Divisor pairs_in_row;
  cuda::Divisor run_packets;
};

struct Jobs {
  Job each[2];
};

template <class Bits>
__global__ void __launch_bounds__(kThreads) copy_packets(const __grid_constant__ Jobs jobs) {
  constexpr int kWidth = 16 / sizeof(Bits);
  cuda::await_earlier_kernels();
  const Job& job = jobs.each[blockIdx.y];
  const Packing& packing = job.packing;
  int outer = blockIdx.x * (kThreads / 2) + threadIdx.x / 2;
  if (outer >= job.pairs) return;
  const int inner = job.inner.take(outer);
  const int packet = 2 * job.pairs_in_row.take(outer) + threadIdx.x % 2;
  if (packet >= job.packets) return;
  int run = packet;
  const int first = job.run_packets.take(run) * kWidth;
  const Bits* source = static_cast<const Bits*>(packing.source) +
                       outer * packing.outer.source_stride + inner * packing.inner.source_stride +
                       (run * packing.runs.length + first) * packing.runs.source_stride;
  const int count = packing.runs.length - first;
  cuda::Vector<Bits, kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    values[i] = i < count ? source[i * packing.runs.source_stride] : 0;
  }
  const int64_t row = outer * packing.outer.target_stride + inner * packing.inner.target_stride;
  static_cast<cuda::Vector<Bits, kWidth>*>(packing.target)[row + packet] = values;
}

}  // namespace

Status pack(const cuda::Queue& queue, DType dtype, std::initializer_list<Packing> packings) {
  Jobs jobs = {};
  dim3 blocks(0, 0);
  for (const Packing& packing : packings) {
    const int64_t run_packets = ceil_div(packing.runs.length * size_of(dtype), 16);
    const int64_t packets = packing.runs.count * run_packets;
    const int64_t pairs = packing.outer.size * packing.inner.size * ceil_div(packets, 2);
    OPKILN_REQUIRE(pairs <= 1 << 30, "on CUDA, one image or the weight can have at most 32 GB");
    jobs.each[blocks.y++] = {packing,
                             static_cast<int>(pairs),
                             static_cast<int>(packets),
                             cuda::Divisor(packing.inner.size),
                             cuda::Divisor(ceil_div(packets, 2)),
                             cuda::Divisor(run_packets)};
    blocks.x = std::max<unsigned>(blocks.x, ceil_div(pairs, kThreads / 2));
  }
  const auto kernel = size_of(dtype) == 2   ? copy_packets<uint16_t>
                      : size_of(dtype) == 4 ? copy_packets<uint32_t>
                                            : copy_packets<uint64_t>;
  return queue.launch({blocks, kThreads}, kernel, jobs);
}

}  // namespace opkiln::ops::deform
