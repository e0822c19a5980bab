// Takes the sorted boxes a batch at a time. The whole GPU tests a batch against the boxes kept so
// far and against itself; one block then settles it. So memory is linear, a dropped box is never
// tested against again, and the host needs to know nothing until the end.
#include <cub/device/device_radix_sort.cuh>

#include "opkiln/cuda.cuh"
#include "ops/nms/nms.h"

namespace opkiln::ops {
namespace {

using cuda::kAllLanes;
using cuda::kWarpSize;

constexpr int kBatch = 1024;
constexpr int kWords = kBatch / kWarpSize;
constexpr int kThreads = 256;

template <class Real>
struct NmsState {
  int count;
  Real threshold;
  // By rank. Each batch's survivors move to the front, behind those of earlier batches.
  Box<Real>* boxes;
  int64_t* categories;  // May be null.
  const int* order;
  // For the current batch: whether a kept box suppresses each box, and [word][box] bits for the
  // earlier boxes of the batch that would.
  int* dropped;
  uint32_t* rivals;
  int64_t* keep;
  int64_t* kept;
};

__global__ void make_keys(const void* scores, DType dtype, int count, uint64_t* keys, int* order) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  keys[index] = load_sort_key(scores, dtype, index);
  order[index] = index;
}

template <class Real>
__global__ void start_state(NmsState<Real> state, const void* boxes, DType dtype, const void* idxs,
                            DType idxs_dtype) {
  const int rank = blockIdx.x * kThreads + threadIdx.x;
  if (rank == 0) *state.kept = 0;
  if (rank >= state.count) return;
  const int index = state.order[rank];
  state.boxes[rank] = load_box<Real>(boxes, dtype, index);
  if (state.categories != nullptr) state.categories[rank] = load_category(idxs, idxs_dtype, index);
  if (rank < kBatch) state.dropped[rank] = 0;
  state.keep[rank] = -1;
}

// Bit i is set if box `first + i`, which is before `end`, would suppress box `rank`.
template <class Real>
__device__ uint32_t find_rivals(const NmsState<Real>& state, int rank, Box<Real> box, int first,
                                int end) {
  __shared__ Box<Real> others[kWarpSize];
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    others[threadIdx.x] = state.boxes[min(first + static_cast<int>(threadIdx.x), state.count - 1)];
  }
  __syncthreads();
  // Most pairs are far apart, so a test with no division comes first. Its margin covers rounding.
  const Real least_shared =
      larger(state.threshold * box_area(box) * Real(0.99), std::numeric_limits<Real>::denorm_min());
  uint32_t near = state.threshold >= 0 ? 0 : kAllLanes;
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) {
    if (intersection_area(others[i], box) >= least_shared) near |= 1U << i;
  }
  if (end - first < kWarpSize) near &= (1U << max(end - first, 0)) - 1;
  uint32_t rivals = 0;
  for (; near != 0; near &= near - 1) {
    const int i = __ffs(near) - 1;
    if (intersection_over_union(others[i], box) > state.threshold &&
        (state.categories == nullptr || state.categories[first + i] == state.categories[rank])) {
      rivals |= 1U << i;
    }
  }
  return rivals;
}

// A thread for each box of the batch. The first kWords rows of blocks each take a word of the
// batch itself, and the others share the kept boxes.
template <class Real>
__global__ void __launch_bounds__(kThreads) test_batch(NmsState<Real> state, int first) {
  const int slot = blockIdx.x * kThreads + threadIdx.x;
  const int rank = min(first + slot, state.count - 1);
  const Box<Real> box = state.boxes[rank];
  if (blockIdx.y < kWords) {
    if (blockIdx.y * kWarpSize >= (blockIdx.x + 1) * kThreads) return;
    state.rivals[blockIdx.y * kBatch + slot] =
        find_rivals(state, rank, box, first + blockIdx.y * kWarpSize, rank);
    return;
  }
  const int kept = static_cast<int>(*state.kept);
  uint32_t rivals = 0;
  for (int other = (blockIdx.y - kWords) * kWarpSize; other < kept;
       other += (gridDim.y - kWords) * kWarpSize) {
    rivals |= find_rivals(state, rank, box, other, kept);
  }
  if (rivals != 0) state.dropped[slot] = 1;
}

// A thread for each box of the batch. The warps settle their boxes in turn.
template <class Real>
__global__ void __launch_bounds__(kBatch) settle_batch(NmsState<Real> state, int first) {
  __shared__ uint32_t survivors[kWords];
  const int slot = threadIdx.x;
  const int warp = slot / kWarpSize;
  const int rank = min(first + slot, state.count - 1);
  bool alive = first + slot < state.count && state.dropped[slot] == 0;
  state.dropped[slot] = 0;
  uint32_t rivals[kWords];
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    rivals[word] = alive && word <= warp ? state.rivals[word * kBatch + slot] : 0;
  }
  const Box<Real> box = state.boxes[rank];
  const int64_t category = state.categories != nullptr ? state.categories[rank] : 0;
  const int index = state.order[rank];
  int position = static_cast<int>(*state.kept);

#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    if (word == warp) {
      // A box depends only on earlier ones, so each round fixes at least one more for good.
      uint32_t guess = 0;
      uint32_t next = __ballot_sync(kAllLanes, alive);
      while (next != guess) {
        guess = next;
        next = __ballot_sync(kAllLanes, alive && (rivals[word] & guess) == 0);
      }
      if (slot % kWarpSize == 0) survivors[word] = guess;
    }
    __syncthreads();
    const uint32_t settled = survivors[word];
    alive = alive && (rivals[word] & settled) == 0;
    if (word < warp) position += __popc(settled);
  }

  position += __popc(survivors[warp] & ((1U << slot % kWarpSize) - 1));
  if (alive) {
    state.boxes[position] = box;
    if (state.categories != nullptr) state.categories[position] = category;
    state.keep[position] = index;
  }
  if (slot == kBatch - 1) *state.kept = position + (alive ? 1 : 0);
}

// A radix sort is stable, so ties stay in the order of their indices.
Status sort_by_score(const TensorView& scores, const int*& sorted, Context& context) {
  const auto count = static_cast<int>(scores.size(0));
  uint64_t* keys = nullptr;
  int* order = nullptr;
  OPKILN_TRY(context.scratch(keys, 2 * count));
  OPKILN_TRY(context.scratch(order, 2 * count));
  OPKILN_TRY(cuda::launch(context, {cuda::blocks_for(count, kThreads), kThreads}, make_keys,
                          scores.data, scores.dtype, count, keys, order));
  cub::DoubleBuffer<uint64_t> key_buffers(keys, keys + count);
  cub::DoubleBuffer<int> order_buffers(order, order + count);
  char* workspace = nullptr;
  size_t bytes = 0;
  const auto sort = [&] {
    return cuda::check(cub::DeviceRadixSort::SortPairs(
                           workspace, bytes, key_buffers, order_buffers, count, 0,
                           scores.dtype == DType::kFloat64 ? 64 : 32, cuda::stream(context)),
                       "sort the scores");
  };
  OPKILN_TRY(sort());  // With no workspace, this only sizes it.
  OPKILN_TRY(context.scratch(workspace, static_cast<int64_t>(bytes)));
  OPKILN_TRY(sort());
  sorted = order_buffers.Current();
  return Status::success();
}

template <class Real>
Status suppress(const NmsArgs& args, int64_t* kept, Context& context) {
  NmsState<Real> state{};
  state.count = static_cast<int>(args.boxes.size(0));
  state.threshold = round_threshold_down<Real>(args.iou_threshold);
  state.keep = args.keep.as<int64_t>();
  state.kept = kept;
  if (state.count > 0) OPKILN_TRY(sort_by_score(args.scores, state.order, context));
  OPKILN_TRY(context.scratch(state.boxes, state.count));
  if (args.idxs) OPKILN_TRY(context.scratch(state.categories, state.count));
  OPKILN_TRY(context.scratch(state.rivals, kWords * kBatch));
  OPKILN_TRY(context.scratch(state.dropped, kBatch));
  const TensorView idxs = args.idxs.value_or(TensorView{});
  OPKILN_TRY(cuda::launch(context, {cuda::blocks_for(state.count + 1, kThreads), kThreads},
                          start_state<Real>, state, args.boxes.data, args.boxes.dtype, idxs.data,
                          idxs.dtype));
  constexpr int kMostKeptRows = 224;
  for (int first = 0; first < state.count; first += kBatch) {
    const dim3 blocks(cuda::blocks_for(std::min(state.count - first, kBatch), kThreads),
                      kWords + std::min(first / kWarpSize, kMostKeptRows));
    OPKILN_TRY(cuda::launch(context, {blocks, kThreads}, test_batch<Real>, state, first));
    OPKILN_TRY(cuda::launch(context, {1, kBatch}, settle_batch<Real>, state, first));
  }
  return Status::success();
}

Status suppress_into(const NmsArgs& args, int64_t* kept, Context& context) {
  return args.boxes.dtype == DType::kFloat64 ? suppress<double>(args, kept, context)
                                             : suppress<float>(args, kept, context);
}

Status nms_padded_cuda(const NmsArgs& args, Context& context) {
  return suppress_into(args, args.count.as<int64_t>(), context);
}

Status nms_cuda(const NmsArgs& args, Context& context) {
  const cudaStream_t stream = cuda::stream(context);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  OPKILN_TRY(cuda::check(cudaStreamIsCapturing(stream, &capture), "query the stream"));
  OPKILN_REQUIRE(capture == cudaStreamCaptureStatusNone,
                 "its result's size depends on the data, so a CUDA graph can't hold it; use "
                 "nms_padded");
  int64_t* kept = nullptr;
  OPKILN_TRY(context.scratch(kept, 1));
  OPKILN_TRY(suppress_into(args, kept, context));
  int64_t count = 0;
  OPKILN_TRY(
      cuda::check(cudaMemcpyAsync(&count, kept, sizeof(count), cudaMemcpyDeviceToHost, stream),
                  "read the count of kept boxes"));
  OPKILN_TRY(cuda::check(cudaStreamSynchronize(stream), "wait for the count of kept boxes"));
  context.set_count(count);
  return Status::success();
}

}  // namespace

OPKILN_KERNELS(nms, NmsArgs) { op.kernel(Device::kCuda, nms_cuda); }
OPKILN_KERNELS(nms_padded, NmsArgs) { op.kernel(Device::kCuda, nms_padded_cuda); }

}  // namespace opkiln::ops
