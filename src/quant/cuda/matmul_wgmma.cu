// The pipelined product on Hopper. One thread feeds a ring of stages with tensor copies, and two
// warpgroups unpack the next weights while the tensor cores work on the last. When there are too
// few blocks to fill the GPU, a cluster shares the depth and adds up through shared memory.
#include <algorithm>
#include <limits>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/wgmma.cuh"
#include "quant/cuda/stage_reader.cuh"

namespace opkiln::quant::gpu {
namespace {

constexpr int kMostSlots = 6;
constexpr int kMostParts = kMostClusterBlocks;

template <Direction Way, int Warps, int Tiles, int Tokens, int BlocksPerSm>
struct HopperShape : BlockShape<Way, Warps, Tiles, Tokens> {
  static constexpr int kSums = Tiles * Tokens / 2;
  // With this many sums, a whole warpgroup must hand its registers to the other two.
  static constexpr bool kMovesRegisters = kSums > 64 && Warps == 8;
  static constexpr int kAllThreads = (Warps + (kMovesRegisters ? 4 : 1)) * kWarpSize;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  static constexpr Lookup kLookup = Tokens <= 128 ? Lookup::kNibbles : Lookup::kPermutes;
};

// For levels. It unpacks each weight half as often as 128 tokens do, which hides all of the lookup.
using LongShape = HopperShape<Direction::kForward, 8, 1, 256, 1>;
// For other weights, since it copies a third less.
using WideShape = HopperShape<Direction::kForward, 8, 2, 128, 1>;

struct Pipeline {
  CUtensorMap activations;
  CUtensorMap arrays[kArrayCount];
  StageLayout layout;
  Schedule schedule;
  Output y;
  int slots;
  int ring_bytes;
};

struct SlotBarriers {
  Barrier filled;
  Barrier emptied;
};

// The last stands for the stage before the first, which is released like any other.
using Barriers = SlotBarriers[kMostSlots + 1];

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// L2 prefetches this many stages while the kernel ahead finishes, and the kernel behind is let in
// when this many are left.
constexpr int kOverlapStages = 4;

struct RingPosition {
  int slot = 0;
  int parity = 0;

  __device__ void advance(int slots) {
    if (++slot < slots) return;
    slot = 0;
    parity ^= 1;
  }
};

template <class Shape>
__device__ void feed(const Pipeline& pipeline, const BlockWork<Shape>& work, char* ring,
                     Barriers& barriers) {
  const StageLayout& layout = pipeline.layout;
  const auto for_each_patch = [&](int stage, const auto& body) {
#pragma unroll
    for (int array = 0; array < kArrayCount; ++array) {
      if (layout.patches[array].data == nullptr) continue;
      body(array,
           int3{0, layout.unit_of(array, work.first_column(stage)), work.first_row_tile(stage)});
    }
  };
  prefetch_map(pipeline.activations);
  for (int stage = work.first_stage; stage < min(work.first_stage + kOverlapStages, work.end_stage);
       ++stage) {
    for_each_patch(stage,
                   [&](int array, int3 origin) { prefetch_box(pipeline.arrays[array], origin); });
  }
  await_earlier_kernels(false);

  RingPosition at;
  for (int stage = work.first_stage; stage < work.end_stage; ++stage, at.advance(pipeline.slots)) {
    char* slot = ring + at.slot * layout.bytes;
    Barrier& filled = barriers[at.slot].filled;
    barriers[at.slot].emptied.await(at.parity ^ 1);
    filled.expect(layout.copied_bytes);
    for_each_patch(stage, [&](int array, int3 origin) {
      copy_box(slot + layout.patches[array].offset, pipeline.arrays[array], origin, filled);
    });
    for (int panel = 0; panel < 2; ++panel) {
      const int3 origin = {(2 * stage + panel) * (kPanelRowBytes / 4), work.first_token, 0};
      copy_box(slot + panel * Shape::kPanelBytes, pipeline.activations, origin, filled);
    }
  }
}

template <class T, Width Kind, bool Uniform, class Shape>
__device__ void accumulate(const Pipeline& pipeline, const BlockWork<Shape>& work, char* ring,
                           Barriers& barriers, int warp,
                           float (&sums)[Shape::kTiles][Shape::kTokens / 2]) {
  // A batch is four products. One runs while the next is unpacked, so two hold registers.
  constexpr int kBatchSteps = 4 / Shape::kTiles;
  const int lane = threadIdx.x % kWarpSize;
  StageReader<T, Kind, Shape, Uniform> reader(pipeline.layout, ring + pipeline.ring_bytes,
                                              work.first_column(work.first_stage), warp, lane);
  if constexpr (Kind == Width::kLevels) sync_first<Shape::kThreads>();
  SlotBarriers* previous = &barriers[kMostSlots];
  const auto multiply = [&](const char* slot, uint64_t activations, int stage) {
    if (work.end_stage - stage <= kOverlapStages) admit_next_kernel();
    reader.begin(slot, work.first_column(stage));
#pragma unroll
    for (int first = 0; first < kStageSteps; first += kBatchSteps) {
      Fragment weights[kBatchSteps][Shape::kTiles];
#pragma unroll
      for (int i = 0; i < kBatchSteps; i += 2) reader.read(first + i, weights[i], weights[i + 1]);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        pin(weights[i / 4 / Shape::kTiles][i / 4 % Shape::kTiles].words[i % 4]);
      begin_products();
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int step = first + i;
        const int offset =
            step / kPanelSteps * Shape::kPanelBytes + step % kPanelSteps * kStepColumns * sizeof(T);
#pragma unroll
        for (int r = 0; r < Shape::kTiles; ++r)
          wgmma<T>(sums[r], weights[i][r], activations + offset / 16);
      }
      commit_products();
      await_products<1>();
      if (first == 0 && lane == 0) previous->emptied.arrive();
    }
  };
  // With few tokens every instruction here counts, so the ring is walked in laps, by additions.
  int stage = work.first_stage;
#pragma unroll 1
  for (int parity = 0; stage < work.end_stage; parity ^= 1) {
    const int end = min(stage + pipeline.slots, work.end_stage);
    const char* slot = ring;
    uint64_t activations = swizzled_rows(shared_address(ring));
    SlotBarriers* own = barriers;
#pragma unroll 1
    do {
      own->filled.await(parity);
      multiply(slot, activations, stage);
      previous = own++;
      slot += pipeline.layout.bytes;
      activations = activations >> 32 << 32 |
                    (static_cast<uint32_t>(activations) + pipeline.layout.bytes / 16U);
    } while (++stage < end);
  }
  await_products<0>();
#pragma unroll
  for (int i = 0; i < Shape::kSums; ++i) pin(sums[i % Shape::kTiles][i / Shape::kTiles]);
}

// In the order of the blocks, so that the bits never change.
__device__ float4 cluster_sums(const float* place, int parts) {
  float4 values[kMostParts];
#pragma unroll
  for (int part = 0; part < kMostParts; ++part) {
    values[part] = part < parts ? load_from_block(place, part) : float4{};
  }
  float4 total = values[0];
#pragma unroll
  for (int part = 1; part < kMostParts; ++part) total = add(total, values[part]);
  return total;
}

#endif

template <class T, Width Kind, class Shape>
__global__ void __launch_bounds__(Shape::kAllThreads, Shape::kBlocksPerSm)
    wgmma_kernel(const __grid_constant__ Pipeline pipeline) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ __align__(kStageAlignment) char ring[];
  auto& barriers =
      *reinterpret_cast<Barriers*>(ring + pipeline.ring_bytes + pipeline.layout.table_bytes);
  const BlockWork<Shape> work(pipeline.schedule);
  if (work.tokens == 0) return;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x <= kMostSlots) {
    barriers[threadIdx.x].filled.initialize(1);
    barriers[threadIdx.x].emptied.initialize(Shape::kWarps);
  }
  __syncthreads();

  if (warp >= Shape::kWarps) {
    if constexpr (Shape::kMovesRegisters) give_up_registers<40>();
    if (threadIdx.x == Shape::kThreads) feed(pipeline, work, ring, barriers);
  } else {
    if constexpr (Shape::kMovesRegisters) take_registers<232>();
    await_earlier_kernels(false);
    float sums[Shape::kTiles][Shape::kTokens / 2] = {};
    // With more tokens the tensor cores are the limit, and a shorter path would gain nothing.
    constexpr bool kHasShortPath = Shape::kTokens <= 64 && Kind != Width::kWide;
    if (kHasShortPath && pipeline.layout.is_uniform) {
      accumulate<T, Kind, kHasShortPath>(pipeline, work, ring, barriers, warp, sums);
    } else {
      accumulate<T, Kind, false>(pipeline, work, ring, barriers, warp, sums);
    }

    auto* spilled = reinterpret_cast<float*>(ring);
    const int parts = pipeline.schedule.parts;
    sync_first<Shape::kThreads>();
    spill_sums<T, Kind, Shape>(sums, spilled, warp, threadIdx.x % kWarpSize);
    if (parts == 1) {
      sync_first<Shape::kThreads>();
      write_sums<T>(pipeline.y, work, spilled, 0, 1, own_sums);
    } else {
      sync_cluster();
      write_sums<T>(pipeline.y, work, spilled, work.part, parts,
                    [&](const float* place) { return cluster_sums(place, parts); });
      meet_cluster();  // A block's memory must outlast the others' reads.
    }
  }
#endif
}

int slots_beside(const Gpu& gpu, const StageLayout& layout, int blocks) {
  return (shared_bytes_each(gpu, blocks) - layout.table_bytes -
          static_cast<int>(sizeof(Barriers))) /
         layout.bytes;
}

// A block has a multiprocessor to itself if its ring would otherwise be too short to hide a copy.
template <class Shape>
int blocks_per_sm(const Gpu& gpu, const StageLayout& layout) {
  return slots_beside(gpu, layout, Shape::kBlocksPerSm) >= 3 ? Shape::kBlocksPerSm : 1;
}

template <class Shape>
Status run(const Queue& queue, const PackedWeight& weight, const Input& x, const Output& y,
           int parts) {
  Pipeline pipeline{
      {}, {}, {weight, Shape{}}, make_schedule(x, y, Shape::kOutputs, Shape::kTokens), y};
  const StageLayout& layout = pipeline.layout;
  pipeline.schedule.parts = parts;
  const int beside_ring = layout.table_bytes + sizeof(Barriers);
  const Gpu& gpu = queue.features.gpu;
  pipeline.slots =
      std::min(slots_beside(gpu, layout, blocks_per_sm<Shape>(gpu, layout)), kMostSlots);
  pipeline.ring_bytes = std::max(pipeline.slots * layout.bytes, Shape::kSumsBytes);

  const auto tokens = static_cast<uint64_t>(x.tokens);
  OPKILN_TRY(make_tensor_map(
      {x.data, {x.depth / 2U, tokens, 1}, {kPanelRowBytes / 4, Shape::kTokens, 1}, true},
      pipeline.activations));
  for (int array = 0; array < kArrayCount; ++array) {
    const Patch& patch = layout.patches[array];
    if (patch.data == nullptr) continue;
    const uint32_t words = patch.unit_bytes / 4;
    OPKILN_TRY(make_tensor_map(
        {patch.data,
         {words, static_cast<uint64_t>(patch.units), static_cast<uint64_t>(layout.row_tiles)},
         {words, static_cast<uint32_t>(patch.patch_units), Shape::kPatchRows / kTileRows},
         false},
        pipeline.arrays[array]));
  }
  const Launch shape{static_cast<unsigned>(pipeline.schedule.blocks()), Shape::kAllThreads,
                     pipeline.ring_bytes + beside_ring, parts};
  return visit_half(x.dtype, [&](auto zero) {
    const auto launch = [&](auto kind) {
      return queue.launch(shape, wgmma_kernel<decltype(zero), decltype(kind)::value, Shape>,
                          pipeline);
    };
    if constexpr (std::is_same_v<Shape, LongShape>) {
      return launch(WidthConstant<Width::kLevels>{});
    } else if constexpr (std::is_same_v<Shape, WideShape>) {
      return visit_plain_width<Shape>(layout, launch);
    } else {
      return visit_width<Shape>(layout, launch);
    }
  });
}

// What one block takes, in microseconds, fitted to 16 layers and up to 1024 tokens on an H100.
// Only the ratios matter.
struct Cost {
  float stage;
  float block;        // To start, and to write the results.
  float cluster;      // To add up the parts.
  float lookups = 0;  // What levels add to a stage.
};

// Finds the shape of block, and the number of parts, that should finish first.
class Choice {
 public:
  Choice(const Queue& queue, const PackedWeight& weight, const Input& x, const Output& y)
      : queue_(queue), weight_(weight), x_(x), y_(y) {}

  template <class Shape>
  void consider(Cost cost) {
    const Schedule schedule = make_schedule(x_, y_, Shape::kOutputs, Shape::kTokens);
    const int crowd = blocks_per_sm<Shape>(queue_.features.gpu, {weight_, Shape{}});
    if (weight_.levels != nullptr) cost.stage += cost.lookups;
    for (int parts = 1; parts <= std::min(kMostParts, schedule.stages); ++parts) {
      const int alone = queue_.features.resident_clusters[0][parts - 1];
      const int full = queue_.features.resident_clusters[crowd - 1][parts - 1];
      if (alone == 0) continue;
      // How many blocks the busiest multiprocessor gets.
      const int64_t waves = (schedule.blocks() - 1) / full;
      const bool ends_crowded = schedule.blocks() - waves * full > alone;
      const auto turns = static_cast<float>(waves * crowd + (ends_crowded ? 2 : 1));
      const auto stages = static_cast<float>(ceil_div(schedule.stages, parts));
      const float time =
          turns * (stages * cost.stage + cost.block + (parts > 1 ? cost.cluster : 0));
      if (time >= time_) continue;
      time_ = time;
      parts_ = parts;
      run_ = run<Shape>;
    }
  }

  Status start() const { return run_(queue_, weight_, x_, y_, parts_); }

 private:
  const Queue& queue_;
  const PackedWeight& weight_;
  const Input& x_;
  const Output& y_;
  float time_ = std::numeric_limits<float>::infinity();
  int parts_ = 1;
  Status (*run_)(const Queue&, const PackedWeight&, const Input&, const Output&, int) = nullptr;
};

}  // namespace

Status matmul_wgmma(const Queue& queue, const PackedWeight& weight, Direction direction,
                    const Input& x, const Output& y) {
  constexpr Direction kForward = Direction::kForward;
  constexpr Cost kLargest = {1.28F, 4, 4};
  Choice choice(queue, weight, x, y);
  if (direction == Direction::kBackward) {
    choice.consider<HopperShape<Direction::kBackward, 8, 2, 128, 1>>(kLargest);
  } else {
    choice.consider<HopperShape<kForward, 8, 1, 16, 2>>({0.23F, 0.57F, 0.24F, 0.09F});
    choice.consider<HopperShape<kForward, 8, 1, 32, 2>>({0.29F, 0.46F, 0.49F, 0.1F});
    choice.consider<HopperShape<kForward, 8, 1, 64, 2>>({0.42F, 0.95F, 0.61F, 0.16F});
    choice.consider<HopperShape<kForward, 8, 1, 128, 1>>({0.67F, 2.42F, 2.14F, 0.12F});
    if (weight.levels != nullptr) {
      choice.consider<LongShape>(kLargest);
    } else {
      choice.consider<WideShape>(kLargest);
    }
  }
  return choice.start();
}

}  // namespace opkiln::quant::gpu
