// The pipelined product for any GPU from sm_80. Each thread helps copy the next stage, and then
// multiplies the present one. When there are too few blocks to fill the GPU, several share the
// depth, and a second kernel adds up their sums.
#include <algorithm>

#include "quant/cuda/stage_reader.cuh"

namespace opkiln::quant::gpu {
namespace {

// Two stages of the bulkiest form take 91 KB, and the smallest of these GPUs offers 99.
template <Direction Way>
using AmpereShape = BlockShape<Way, 4, 2, 64>;

constexpr int kPieceBytes = 16;

// Where piece `piece` of a token's 16 in a stage lies.
template <class Shape>
__device__ int piece_offset(int token, int piece) {
  return piece / 8 * Shape::kPanelBytes + token * kPanelRowBytes +
         (piece % 8 ^ token % 8) * kPieceBytes;
}

template <class Shape>
__device__ void copy_stage(const StageLayout& layout, const Input& x, const BlockWork<Shape>& work,
                           int stage, char* slot) {
  constexpr int kPieces = kStageDepth / 8;
  const int piece = threadIdx.x % kPieces;
  const int k = stage * kStageDepth + 8 * piece;
#pragma unroll
  for (int first = 0; first < Shape::kTokens; first += Shape::kThreads / kPieces) {
    const int m = first + threadIdx.x / kPieces;
    const int64_t token = work.first_token + m;
    const bool inside = token < x.tokens && k < x.depth;
    copy_async(slot + piece_offset<Shape>(m, piece),
               static_cast<const uint16_t*>(x.data) + (inside ? token * x.depth + k : 0), inside);
  }

  constexpr int kThreadsPerRow = Shape::kThreads / (Shape::kPatchRows / kTileRows);
  const int row = threadIdx.x / kThreadsPerRow;
  const int row_tile = work.first_row_tile(stage) + row;
#pragma unroll
  for (int array = 0; array < kArrayCount; ++array) {
    const Patch& patch = layout.patches[array];
    if (patch.data == nullptr) continue;
    const int unit = layout.unit_of(array, work.first_column(stage));
    const int bytes = patch.patch_units * patch.unit_bytes;
    const int present = row_tile < layout.row_tiles
                            ? min(patch.patch_units, patch.units - unit) * patch.unit_bytes
                            : 0;
    const char* source = patch.data + (int64_t{row_tile} * patch.units + unit) * patch.unit_bytes;
#pragma unroll 1
    for (int at = threadIdx.x % kThreadsPerRow * kPieceBytes; at < bytes;
         at += kThreadsPerRow * kPieceBytes) {
      copy_async(slot + patch.offset + row * bytes + at, at < present ? source + at : patch.data,
                 at < present);
    }
  }
}

// With several parts, `parts` takes each one's sums as [tokens][output_blocks * kOutputs].
template <class T, Width Kind, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 3)
    mma_kernel(const __grid_constant__ StageLayout layout, const Schedule schedule, const Input x,
               const Output y, float4* parts) {
  extern __shared__ __align__(kStageAlignment) char slots[];
  const BlockWork<Shape> work(schedule);
  if (work.tokens == 0) return;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_earlier_kernels();
  StageReader<T, Kind, Shape> reader(layout, slots + 2 * layout.bytes,
                                     work.first_column(work.first_stage), warp, lane);
  float sums[Shape::kTiles][Shape::kTokens / 2] = {};

#pragma unroll 1
  for (int stage = work.first_stage - 1; stage < work.end_stage; ++stage) {
    await_copies();
    __syncthreads();
    if (stage + 1 < work.end_stage) {
      copy_stage(layout, x, work, stage + 1, slots + (stage + 1) % 2 * layout.bytes);
    }
    if (stage < work.first_stage) continue;
    const char* slot = slots + stage % 2 * layout.bytes;
    reader.begin(slot, work.first_column(stage));
#pragma unroll
    for (int step = 0; step < kStageSteps; step += 2) {
      Fragment first[Shape::kTiles];
      Fragment second[Shape::kTiles];
      reader.read(step, first, second);
#pragma unroll
      for (int m = 0; m < Shape::kTokens / 8; ++m) {
        const uint4 inputs =
            load_matrices(slot + piece_offset<Shape>(8 * m + lane % 8, 2 * step + lane / 8));
#pragma unroll
        for (int r = 0; r < Shape::kTiles; ++r) {
          mma<T>(sums[r] + 4 * m, first[r], inputs.x, inputs.y);
          mma<T>(sums[r] + 4 * m, second[r], inputs.z, inputs.w);
        }
      }
    }
  }

  auto* spilled = reinterpret_cast<float*>(slots);
  __syncthreads();
  spill_sums<T, Kind, Shape>(sums, spilled, warp, lane);
  __syncthreads();
  if (parts == nullptr) return write_sums<T>(y, work, spilled, 0, 1, own_sums);

  constexpr int kQuads = Shape::kOutputs / 4;
  const int pitch = schedule.output_blocks * kQuads;
  const int quad = threadIdx.x % kQuads;
  float4* target =
      parts + (work.part * y.tokens + work.first_token) * pitch + work.first_output / 4;
  for (int m = threadIdx.x / kQuads; m < work.tokens; m += Shape::kThreads / kQuads) {
    target[m * pitch + quad] = own_sums(spilled + m * Shape::kSumsPitch + 4 * quad);
  }
}

// The counts are small, or the depth would not have been shared.
__global__ void add_parts(const float4* parts, int count, int pitch, const Output y) {
  await_earlier_kernels();
  const int size = y.tokens * pitch;
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= size) return;
  float4 total = {};
#pragma unroll 4
  for (int part = 0; part < count; ++part) total = add(total, parts[part * size + index]);
  y.finish_four(index / pitch, index % pitch * 4, total);
}

template <class Shape>
Status run(const Queue& queue, const PackedWeight& weight, const Input& x, const Output& y) {
  constexpr int kFewestStages = 4;
  constexpr int kMostParts = 16;
  const StageLayout layout(weight, Shape{});
  Schedule schedule = make_schedule(x, y, Shape::kOutputs, Shape::kTokens);
  const int64_t room = 3 * queue.features.gpu.multiprocessors / schedule.blocks();
  schedule.parts = static_cast<int>(
      std::clamp<int64_t>(std::min<int64_t>(room, schedule.stages / kFewestStages), 1, kMostParts));

  const int pitch = schedule.output_blocks * (Shape::kOutputs / 4);
  const int64_t quads = int64_t{y.tokens} * pitch;
  float4* parts = nullptr;
  if (schedule.parts > 1) OPKILN_TRY(queue.context.scratch(parts, schedule.parts * quads));
  const Launch shape{static_cast<unsigned>(schedule.blocks()), Shape::kThreads,
                     std::max(2 * layout.bytes + layout.table_bytes, Shape::kSumsBytes)};
  OPKILN_TRY(visit_half(x.dtype, [&](auto zero) {
    return visit_width<Shape>(layout, [&](auto kind) {
      return queue.launch(shape, mma_kernel<decltype(zero), decltype(kind)::value, Shape>, layout,
                          schedule, x, y, parts);
    });
  }));
  if (parts == nullptr) return Status::success();
  return queue.launch({blocks_for(quads, 256), 256}, add_parts, parts, schedule.parts, pitch, y);
}

}  // namespace

Status matmul_mma(const Queue& queue, const PackedWeight& weight, Direction direction,
                  const Input& x, const Output& y) {
  return direction == Direction::kForward
             ? run<AmpereShape<Direction::kForward>>(queue, weight, x, y)
             : run<AmpereShape<Direction::kBackward>>(queue, weight, x, y);
}

}  // namespace opkiln::quant::gpu
