// The fewest tokens, for 8-bit codes. As on the CPU, each byte position of a row of codes has a
// table of the products of its activations with all 256 entries, so a code costs one read of four
// bytes whatever the group size. A block makes the tables of 64 positions and walks a share of the
// rows.
//
// The tables lie as [entry][position], so the position alone picks the bank. Four lanes take
// sixteen positions each of one row, and every lane visits its own in another order: a warp then
// reads 32 banks whatever the codes are.
#include <algorithm>

#include "ops/aqlm/cuda/kernels.cuh"
#include "ops/aqlm/cuda/operands.cuh"

namespace opkiln::ops::aqlm {
namespace {

constexpr int kThreads = 512;
constexpr int kEntries = 256;
constexpr int kPositions = 64;
constexpr int kLanePositions = 16;
constexpr int kStepRows = kThreads * kLanePositions / kPositions;
constexpr int kHeldSteps = 14;  // A layer of an 8B model is then loaded all at once.
constexpr int kTableBytes = kEntries * kPositions * sizeof(float);

// The codebooks lie behind the tables. A spare vector after each keeps them in different banks.
__host__ __device__ int book_vectors(const AqlmWeight& weight) {
  return weight.entries * weight.in_group * static_cast<int>(size_of(weight.codebook_dtype)) / 16;
}

int64_t shared_bytes(const AqlmWeight& weight) {
  return kTableBytes + int64_t{weight.books} * (book_vectors(weight) + 1) * 16;
}

__device__ void start_copying_codebooks(const AqlmWeight& weight, uint4* books) {
  const int vectors = book_vectors(weight);
#pragma unroll 1
  for (int index = threadIdx.x; index < weight.books * vectors; index += kThreads) {
    copy_async(books + index + index / vectors, static_cast<const uint4*>(weight.codebooks) + index,
               true);
  }
}

// A thread makes every eighth entry of one position's table. Past the end of a row, that is zeros.
template <class T>
class TableMaker {
 public:
  __device__ TableMaker(const Product& product, uint4* books)
      : product_(product),
        books_(books),
        position_(blockIdx.x * kPositions + threadIdx.x % kPositions) {
    start_copying_codebooks(product.weight, books);
    load_inputs(0);
  }

  // A small codebook repeats to fill the table.
  __device__ void make(float (*tables)[kPositions]) {
    await_copies();
    __syncthreads();
    constexpr int kStride = kThreads / kPositions;
    const AqlmWeight& weight = product_.weight;
    const int eights = weight.in_group / 8;
    const bool is_inside = position_ / weight.books < weight.groups;
    const auto* book = reinterpret_cast<const Vector<T, 8>*>(
        books_ + position_ % weight.books * (book_vectors(weight) + 1));
#pragma unroll 1
    for (int eight = 0; eight < eights; ++eight) {
      if (eight > 0) load_inputs(eight);
#pragma unroll 1
      for (int first = threadIdx.x / kPositions; first < kEntries; first += 4 * kStride) {
        float sums[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int entry = first + i * kStride;
          const Vector<T, 8> values = book[(entry & (weight.entries - 1)) * eights + eight];
          sums[i] = eight == 0 ? 0 : tables[entry][threadIdx.x % kPositions];
#pragma unroll
          for (int k = 0; k < 8; ++k) sums[i] = fmaf(values[k], inputs_[k], sums[i]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
          tables[first + i * kStride][threadIdx.x % kPositions] = is_inside ? sums[i] : 0;
      }
    }
  }

 private:
  __device__ void load_inputs(int eight) {
    const AqlmWeight& weight = product_.weight;
    const int column =
        min(position_ / weight.books, weight.groups - 1) * weight.in_group + 8 * eight;
    inputs_ = {};
    add_eight(inputs_, product_.x, product_.dtype, int64_t{blockIdx.z} * weight.columns + column);
  }

  const Product& product_;
  const uint4* books_;
  int position_;
  Eight inputs_;
};

// The same on the tensor cores, for 2x8g8 in one 16-bit type. A warp makes sixteen entries.
template <class T>
class TensorTableMaker {
 public:
  __device__ TensorTableMaker(const Product& product, uint4* /*books*/)
      : groups_(product.weight.groups) {
    const AqlmWeight& weight = product.weight;
    const auto* entries = static_cast<const uint32_t*>(weight.codebooks) + threadIdx.x % 4;
    const auto* inputs = static_cast<const uint32_t*>(product.x) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      entries_[i / 2].words[i % 2] =
          entries[(i / 2 * weight.entries + (entry(i % 2) & (weight.entries - 1))) * 4];
      const int group =
          min(first_group(i) + static_cast<int>(threadIdx.x % kWarpSize / 4), groups_ - 1);
      inputs_[i] = inputs[(int64_t{blockIdx.z} * groups_ + group) * 4];
    }
  }

  __device__ void make(float (*tables)[kPositions]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float first[4] = {};
      float second[4] = {};
      if (first_group(i) < groups_) {
        mma<T>(first, entries_[0], inputs_[i], 0);
        mma<T>(second, entries_[1], inputs_[i], 0);
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        reinterpret_cast<float4*>(tables[entry(e)])[4 * i + threadIdx.x % 4] = {
            first[2 * e], second[2 * e], first[2 * e + 1], second[2 * e + 1]};
      }
    }
  }

 private:
  __device__ static int entry(int e) {
    return threadIdx.x / kWarpSize * 16 + 8 * e + threadIdx.x % kWarpSize / 4;
  }
  __device__ static int first_group(int i) { return blockIdx.x * kPositions / 2 + 8 * i; }

  int groups_;  // A multiple of 8.
  Fragment entries_[2] = {};
  uint32_t inputs_[4];
};

// At step j a lane reads position j ^ swizzle of its sixteen, which avoids bank conflicts.
class SwizzledLookup {
 public:
  __device__ SwizzledLookup()
      : swizzle_(threadIdx.x % kWarpSize / 2), first_(threadIdx.x % 4 * kLanePositions) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Byte 0 is an offset, byte 1 a code, and the rest zero.
      selectors_[i] = (i ^ swizzle_ % 4) << 4 | 0x7704;
    }
  }

  __device__ float sum(const float (*tables)[kPositions], uint4 codes) const {
    if (swizzle_ & 4) codes = {codes.y, codes.x, codes.w, codes.z};
    if (swizzle_ & 8) codes = {codes.z, codes.w, codes.x, codes.y};
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < kLanePositions; ++j) {
      const uint32_t offset = sizeof(float) * (first_ + (j ^ swizzle_));
      uint32_t address;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(address)
          : "r"(word_of(codes, j / 4)), "r"(offset), "r"(selectors_[j % 4]));
      const float value =
          *reinterpret_cast<const float*>(reinterpret_cast<const char*>(tables) + address);
      sums[j % 4] = j < 4 ? value : sums[j % 4] + value;
    }
    return warp_sum<4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

 private:
  uint32_t swizzle_;
  uint32_t first_;
  uint32_t selectors_[4];
};

// The grid is [slab of positions][share of rows][token].
template <class Maker>
__global__ void __launch_bounds__(kThreads, 1) lookup_kernel(const Product product, int share) {
  extern __shared__ __align__(16) float tables[][kPositions];
  auto* books = reinterpret_cast<uint4*>(tables + kEntries);
  const AqlmWeight& weight = product.weight;
  const int stride = weight.groups * weight.books;
  const int first_row = blockIdx.y * share;
  const int end_row = min(first_row + share, weight.rows);
  const int own = threadIdx.x / 4;
  const int position =
      min(static_cast<int>(blockIdx.x * kPositions + threadIdx.x % 4 * kLanePositions),
          stride - kLanePositions);
  const auto codes_of = [&](int row) {
    return reinterpret_cast<const uint4*>(static_cast<const char*>(weight.codes) +
                                          int64_t{row} * stride + position);
  };
  if (threadIdx.x * 8 < weight.books * book_vectors(weight)) {
    prefetch_line(static_cast<const uint4*>(weight.codebooks) + threadIdx.x * 8);
  }
  await_earlier_kernels();

  // What the tables need is loaded first, or it would queue behind the codes.
  Maker maker(product, books);
  uint4 held[kHeldSteps] = {};
  const auto load_step = [&](int step, int row) {
    if (row < end_row) held[step] = load_once(codes_of(row));
  };
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) load_step(step, first_row + step * kStepRows + own);
  maker.make(tables);
  __syncthreads();

  const SwizzledLookup swizzled;
  float* partials = product.partial(blockIdx.x, blockIdx.z, 0);
#pragma unroll 1
  for (int first = first_row; first < end_row; first += kHeldSteps * kStepRows) {
    const auto row_of = [&](int step) { return first + step * kStepRows + own; };
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (first + step * kStepRows >= end_row) return;
      const float sum = swizzled.sum(tables, held[step]);
      if (threadIdx.x % 4 == 0 && row_of(step) < end_row) partials[row_of(step)] = sum;
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) load_step(step, row_of(kHeldSteps + step));
  }
}

}  // namespace

bool can_look_up(const Product& product, const Gpu& gpu) {
  const AqlmWeight& weight = product.weight;
  const int64_t stride = int64_t{weight.groups} * weight.books;
  return weight.code_bytes == 1 && weight.out_group == 1 && weight.in_group % 8 == 0 &&
         stride > kPositions && stride <= AqlmWeight::kMaxFeatures &&
         stride % kLanePositions == 0 && shared_bytes(weight) <= gpu.shared_bytes &&
         are_aligned(product.x, weight.codes, weight.codebooks);
}

Status look_up(const Queue& queue, const Product& product) {
  const AqlmWeight& weight = product.weight;
  const auto slabs = static_cast<int>(ceil_div(int64_t{weight.groups} * weight.books, kPositions));
  const int shares = std::max(queue.features.gpu.multiprocessors / (slabs * product.tokens), 1);
  const auto share = static_cast<int>(round_up(ceil_div(weight.rows, shares), 8));
  auto* kernel = visit_float(weight.codebook_dtype,
                             [](auto zero) { return &lookup_kernel<TableMaker<decltype(zero)>>; });
  if (weight.books == 2 && weight.in_group == 8 && weight.codebook_dtype == product.dtype &&
      product.dtype != DType::kFloat32) {
    kernel = visit_half(product.dtype,
                        [](auto zero) { return &lookup_kernel<TensorTableMaker<decltype(zero)>>; });
  }
  const dim3 grid(slabs, ceil_div(weight.rows, share), product.tokens);
  return in_parts(queue, product, slabs, [&](const Product& parts) {
    return queue.launch({grid, kThreads, static_cast<int>(shared_bytes(weight))}, kernel, parts,
                        share);
  });
}

}  // namespace opkiln::ops::aqlm
