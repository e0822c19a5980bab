// Many tokens, on Hopper. One thread feeds a ring with tensor copies of the activations. Two
// warpgroups gather 64 rows each straight into A fragments, a unit ahead of the tensor cores, so
// the expanded weight never touches memory.
#include <algorithm>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/wgmma.cuh"
#include "ops/aqlm/cuda/schemes.cuh"

namespace opkiln::ops::aqlm {
namespace {

constexpr int kWarps = 8;
constexpr int kGatherThreads = kWarps * kWarpSize;
constexpr int kThreads = kGatherThreads + 128;
constexpr int kBlockRows = 16 * kWarps;
constexpr int kMostSlots = 3;
constexpr int kMostParts = 8;
constexpr int kTokenBytes = 2 * kUnitColumns;

struct Pipeline {
  CUtensorMap activations;
  Product product;
  int slots;
  int part_units;  // Even. Past the last column, activations arrive as zeros.
};

struct Barriers {
  Barrier filled[kMostSlots];
  Barrier emptied[kMostSlots];
};

// Gathers from L2 are slower than the tensor cores. So two blocks with the same rows and other
// tokens form a cluster, and each warp gathers half a unit and posts it to its twin.
struct Mailbox {
  uint4 fragments[2][kWarpSize];
  Barrier arrived;
};
// A warp posts a unit only after it has had the last one from its twin, who by then has read the
// one before that. So two boxes are enough, and none needs a signal that it is empty.
using Mailboxes = Mailbox[kWarps][2];

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

struct Ring {
  char* memory;
  Barriers& barriers;
  int slots;
  int slot = 0;
  int parity = 0;

  __device__ void advance() {
    if (++slot < slots) return;
    slot = 0;
    parity ^= 1;
  }
};

// A thread's two rows of codes, `Parts` pieces to a unit, of which it reads one. The rows are
// neighbours, so that it stores two results at once.
template <class T, class S, int Parts>
class Gatherer {
 public:
  static constexpr int kFragments = kUnitVectors / 2 / Parts;

  __device__ Gatherer(const AqlmWeight& weight, const TableFor<S>& table, int row, int unit,
                      int part)
      : table_(table),
        units_(weight.columns / kUnitColumns),
        unit_(unit),
        own_(static_cast<const Codes*>(weight.codes) +
             int64_t{min(row, weight.rows - 2)} * units_ * Parts + part) {
    load_codes();
  }

  // Each call takes the next unit. Past the last, that one repeats.
  __device__ void gather(Fragment* weights) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      weights[i / 4].words[i % 4] =
          expand<T, S, 1>(table_, codes_[i % 2], i / 2, threadIdx.x % 4)[0];
    }
    ++unit_;
    load_codes();
  }

 private:
  using Codes = Vector<uint32_t, sizeof(typename S::Unit) / 4 / Parts>;

  __device__ void load_codes() {
    codes_[0] = own_[min(unit_, units_ - 1) * Parts];
    codes_[1] = own_[(min(unit_, units_ - 1) + units_) * Parts];
  }

  const TableFor<S>& table_;
  int units_;
  int unit_;
  const Codes* own_;
  Codes codes_[2];
};

using Fragments = Fragment[kUnitVectors / 2];

template <class T, int Tokens>
class Multiplier {
 public:
  __device__ explicit Multiplier(const Ring& ring) : ring_(ring) {}

  // Starts the next unit's products and waits for the last one's. Fragment i has the columns of
  // step i ^ swizzle.
  __device__ void add(float (&sums)[Tokens / 2], Fragments& weights, int swizzle) {
    const uint64_t activations =
        swizzled_rows(shared_address(ring_.memory + ring_.slot * Tokens * kTokenBytes));
    ring_.barriers.filled[ring_.slot].await(ring_.parity);
#pragma unroll
    for (int i = 0; i < 2 * kUnitVectors; ++i) pin(weights[i / 4].words[i % 4]);
    begin_products();
#pragma unroll
    for (int i = 0; i < kUnitVectors / 2; ++i)
      wgmma<T>(sums, weights[i], activations + 2 * (i ^ swizzle));
    commit_products();
    await_products<1>();
    if (last_slot_ >= 0 && threadIdx.x % kWarpSize == 0)
      ring_.barriers.emptied[last_slot_].arrive();
    last_slot_ = ring_.slot;
    ring_.advance();
  }

 private:
  Ring ring_;
  int last_slot_ = -1;
};

template <class T, class S, int Tokens>
__device__ void multiply_alone(Gatherer<T, S, 1> gatherer, Multiplier<T, Tokens> multiplier,
                               int units, float (&sums)[Tokens / 2]) {
  Fragments even;
  Fragments odd;
  gatherer.gather(even);
#pragma unroll 1
  for (int unit = 0; unit < units; unit += 2) {
    multiplier.add(sums, even, 0);
    gatherer.gather(odd);
    multiplier.add(sums, odd, 0);
    gatherer.gather(even);
  }
}

// Writes to the same address in block `rank`, and counts the bytes on its barrier.
__device__ void post(const Fragment& fragment, const uint4& target, const Barrier& barrier,
                     int rank) {
  asm volatile(
      "{ .reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %4, %6; mapa.shared::cluster.u32 barrier, %5, %6;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [target], {%0, %1, %2, %3}, [barrier]; }" ::"r"(fragment.words[0]),
      "r"(fragment.words[1]), "r"(fragment.words[2]), "r"(fragment.words[3]),
      "r"(shared_address(&target)), "r"(shared_address(&barrier)), "r"(rank)
      : "memory");
}

template <class T, class S, int Tokens>
__device__ void multiply_with_twin(Gatherer<T, S, 2> gatherer, Multiplier<T, Tokens> multiplier,
                                   Mailbox (&boxes)[2], int units, float (&sums)[Tokens / 2]) {
  const int rank = blockIdx.x % 2;
  const int lane = threadIdx.x % kWarpSize;
  Fragment gathered[2];
  gatherer.gather(gathered);
  const auto step = [&](Fragments& weights, Mailbox& box, int parity) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // threadIdx.y is 0. The assembler would put a plain copy off until among the products.
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[i].words[j] = gathered[i].words[j] ^ threadIdx.y;
      post(weights[i], box.fragments[i][lane], box.arrived, 1 - rank);
    }
    gatherer.gather(gathered);
    if (lane == 0) box.arrived.expect(sizeof(box.fragments));
    box.arrived.await(parity);
#pragma unroll
    for (int i = 0; i < 2; ++i) weights[2 + i] = bit_cast<Fragment>(uint4{box.fragments[i][lane]});
    multiplier.add(sums, weights, 2 * rank);
  };
  Fragments even;
  Fragments odd;
#pragma unroll 1
  for (int unit = 0; unit < units; unit += 2) {
    step(even, boxes[0], unit / 2 % 2);
    step(odd, boxes[1], unit / 2 % 2);
  }
}

template <class T, int Tokens>
__device__ void store(const Product& product, int first_token, int row,
                      const float (&sums)[Tokens / 2]) {
  const AqlmWeight& weight = product.weight;
  if (row >= weight.rows) return;
  const int own_token = first_token + threadIdx.x % 4 * 2;
  const auto for_each_pair = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      const int token = own_token + i / 2 * 8 + i % 2;
      const int at = i / 2 * 4 + i % 2;
      if (token < product.tokens) body(token, float2{sums[at], sums[at + 2]});
    }
  };
  if (product.partials != nullptr) {
    for_each_pair([&](int token, float2 pair) {
      *reinterpret_cast<float2*>(product.partial(blockIdx.y, token, row)) = pair;
    });
    return;
  }
  const float2 scale = {weight.scale(row), weight.scale(row + 1)};
  const float2 bias = {product.bias_of(row), product.bias_of(row + 1)};
  for_each_pair([&](int64_t token, float2 pair) {
    *reinterpret_cast<uint32_t*>(static_cast<T*>(product.y) + token * weight.rows + row) =
        round_pair<T>({fmaf(pair.x, scale.x, bias.x), fmaf(pair.y, scale.y, bias.y)});
  });
}

#endif

// Shared memory holds the ring, the table or the mailboxes, and the barriers.
template <class S, int Cluster>
constexpr int kMiddleBytes = Cluster == 2 ? sizeof(Mailboxes) : TableFor<S>::kSharedBytes;

template <class T, class S, int Tokens, int Cluster>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ Pipeline pipeline) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  using Table = TableFor<S>;
  constexpr int kSlotBytes = Tokens * kTokenBytes;
  extern __shared__ __align__(1024) char memory[];
  auto* vectors = reinterpret_cast<uint4*>(memory + pipeline.slots * kSlotBytes);
  Ring ring{memory, *reinterpret_cast<Barriers*>(vectors + kMiddleBytes<S, Cluster> / 16),
            pipeline.slots};

  const AqlmWeight& weight = pipeline.product.weight;
  // Rows change fastest: the codes stay in L2 more easily than the activations would.
  const int row_blocks = (weight.rows + kBlockRows - 1) / kBlockRows;
  const int cluster = blockIdx.x / Cluster;
  const int rank = blockIdx.x % Cluster;
  const int first_token = (cluster / row_blocks * Cluster + rank) * Tokens;
  const int first_unit = blockIdx.y * pipeline.part_units;
  const int end_unit =
      min(first_unit + pipeline.part_units, (weight.columns / kUnitColumns + 1) / 2 * 2);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x < pipeline.slots) {
    ring.barriers.filled[threadIdx.x].initialize(1);
    ring.barriers.emptied[threadIdx.x].initialize(kWarps);
  }
  auto& boxes = *reinterpret_cast<Mailboxes*>(vectors);
  if constexpr (Cluster == 2) {
    if (threadIdx.x < 2 * kWarps) boxes[threadIdx.x / 2][threadIdx.x % 2].arrived.initialize(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    meet_cluster();
  }
  __syncthreads();
  await_earlier_kernels();

  if (warp >= kWarps) {
    give_up_registers<40>();
    if (threadIdx.x != kGatherThreads) return;
    for (int unit = first_unit; unit < end_unit; ++unit, ring.advance()) {
      Barrier& filled = ring.barriers.filled[ring.slot];
      ring.barriers.emptied[ring.slot].await(ring.parity ^ 1);
      filled.expect(kSlotBytes);
      copy_box(memory + ring.slot * kSlotBytes, pipeline.activations,
               {unit * (kTokenBytes / 4), first_token, 0}, filled);
    }
  } else {
    take_registers<232>();
    const Table table(weight, vectors, threadIdx.x / 4);
    table.fill(weight, vectors, kGatherThreads);
    sync_first<kGatherThreads>();
    const int row = cluster % row_blocks * kBlockRows + threadIdx.x / 4 * 2;
    float sums[Tokens / 2] = {};
    const Gatherer<T, S, Cluster> gatherer(weight, table, row, first_unit, rank);
    const Multiplier<T, Tokens> multiplier(ring);
    if constexpr (Cluster == 2) {
      multiply_with_twin(gatherer, multiplier, boxes[warp], end_unit - first_unit, sums);
    } else {
      multiply_alone(gatherer, multiplier, end_unit - first_unit, sums);
    }
    await_products<0>();
#pragma unroll
    for (float& sum : sums) pin(sum);
    store<T, Tokens>(pipeline.product, first_token, row, sums);
  }
#endif
}

template <class T, class S, int Tokens, int Cluster = 1>
Status run(const Queue& queue, const Product& product) {
  const Gpu& gpu = queue.features.gpu;
  const AqlmWeight& weight = product.weight;
  constexpr int kSlotBytes = Tokens * kTokenBytes;
  constexpr int kBesideRing = kMiddleBytes<S, Cluster> + sizeof(Barriers);
  Pipeline pipeline{
      {}, product, std::min((gpu.shared_bytes - kBesideRing) / kSlotBytes, kMostSlots)};
  const BoxedArray x{product.x,
                     {weight.columns / 2U, static_cast<uint64_t>(product.tokens), 1},
                     {kTokenBytes / 4, Tokens, 1},
                     true};
  OPKILN_TRY(make_tensor_map(x, pipeline.activations));

  // When there are too few blocks to fill the GPU, several share the columns.
  const int64_t blocks =
      ceil_div(weight.rows, kBlockRows) * ceil_div(product.tokens, Cluster * Tokens) * Cluster;
  const int units = weight.columns / kUnitColumns;
  const int64_t wanted = std::clamp<int64_t>(gpu.multiprocessors / blocks, 1, kMostParts);
  pipeline.part_units =
      static_cast<int>(std::max<int64_t>(round_up(ceil_div(units, wanted), 2), 8));
  const auto parts = static_cast<int>(ceil_div(units, pipeline.part_units));
  return in_parts(queue, product, parts, [&](const Product& with_partials) {
    pipeline.product = with_partials;
    return queue.launch(
        {dim3(blocks, parts), kThreads, pipeline.slots * kSlotBytes + kBesideRing, Cluster},
        prefill_kernel<T, S, Tokens, Cluster>, pipeline);
  });
}

}  // namespace

Status prefill(const Queue& queue, const Product& product) {
  return visit_tuned(product, [&](auto scheme, auto zero) {
    using S = decltype(scheme);
    using T = decltype(zero);
    if constexpr (S::kCodeBytes == 2 && S::kEntryVectors == 1) {
      if (product.tokens > 256) return run<T, S, 256, 2>(queue, product);
    }
    return product.tokens <= 64 ? run<T, S, 64>(queue, product) : run<T, S, 256>(queue, product);
  });
}

}  // namespace opkiln::ops::aqlm
