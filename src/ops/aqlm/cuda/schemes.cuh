// The schemes that have tuned kernels, and where those keep a codebook.
//
// Activations and codebooks have the same 16-bit type there, so a vector of 16 bytes is eight
// columns. A unit is the codes of eight vectors of one row.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/aqlm/cuda/kernels.cuh"

namespace opkiln::ops::aqlm {

inline constexpr int kUnitVectors = 8;
inline constexpr int kUnitColumns = 8 * kUnitVectors;

template <int CodeBytes, int Books, int Group>
struct Scheme {
  static constexpr int kCodeBytes = CodeBytes;
  static constexpr int kBooks = Books;
  static constexpr int kEntryVectors = Group / 8;
  using Unit = Vector<uint32_t, kUnitColumns / Group * Books * CodeBytes / 4>;

  static bool matches(const AqlmWeight& weight) {
    return weight.code_bytes == CodeBytes && weight.books == Books && weight.in_group == Group;
  }

  // As stored: the table takes it modulo the entries.
  template <class Codes>
  __device__ static uint32_t code(const Codes& unit, int vector, int book) {
    const int byte = (vector / kEntryVectors * Books + book) * CodeBytes;
    if constexpr (CodeBytes == 1) return __byte_perm(unit[byte / 4], 0, 0x4440 + byte % 4);
    return byte % 4 == 0 ? unit[byte / 4] & 0xffffU : unit[byte / 4] >> 16;
  }
};

// Calls body(scheme) if the weight has one of these, and says whether it did.
template <class Body>
bool visit_scheme(const AqlmWeight& weight, const Body& body) {
  const auto first_match = [&](auto... schemes) {
    return ((schemes.matches(weight) && (body(schemes), true)) || ...);
  };
  return first_match(Scheme<1, 2, 8>{}, Scheme<1, 1, 8>{}, Scheme<1, 4, 8>{}, Scheme<1, 2, 16>{},
                     Scheme<1, 4, 16>{}, Scheme<1, 8, 32>{}, Scheme<2, 1, 8>{}, Scheme<2, 1, 16>{},
                     Scheme<2, 2, 8>{});
}

// Calls body(scheme, zero of the dtype) for a product that has_tuned_kernels() accepts.
template <class Body>
Status visit_tuned(const Product& product, const Body& body) {
  Status status = Status::error("no tuned kernel takes these codes and codebooks");
  visit_scheme(product.weight, [&](auto scheme) {
    status = visit_half(product.dtype, [&](auto zero) { return body(scheme, zero); });
  });
  return status;
}

// A table is made by each thread from the weight, its shared memory and which of eight neighbouring
// readers it is. The block calls fill(), then synchronizes. read() gives a piece of a vector.

// 8-bit codebooks in shared memory. Eight vectors are read in a cycle if they lie in different
// banks, which random codes don't give. With eight interleaved copies, each reader has its own.
template <class S>
class CopiedTable {
 public:
  static constexpr int kVectors = S::kBooks * S::kEntryVectors * 256;
  static constexpr int kCopies = std::clamp(4096 / kVectors, 1, 8);
  static constexpr int kSharedBytes = kVectors * kCopies * 16;

  __device__ CopiedTable(const AqlmWeight& /*weight*/, uint4* shared, int reader)
      : own_(shared + reader % kCopies) {}

  // A small codebook repeats to fill the table.
  __device__ static void fill(const AqlmWeight& weight, uint4* shared, int threads) {
    for (int index = threadIdx.x; index < kVectors * kCopies; index += threads) {
      const int plane = index / kCopies / 256;
      const int entry = index / kCopies & (weight.entries - 1);
      const int source = (plane / S::kEntryVectors * weight.entries + entry) * S::kEntryVectors +
                         plane % S::kEntryVectors;
      // Through L1, which serves all the copies with one request.
      asm volatile(
          "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared + index)),
          "l"(static_cast<const uint4*>(weight.codebooks) + source)
          : "memory");
    }
    await_copies();
  }

  template <class Piece>
  __device__ Piece read(int book, uint32_t code, int part, int piece) const {
    const uint4* vector = own_ + code * kCopies + (book * S::kEntryVectors + part) * 256 * kCopies;
    return reinterpret_cast<const Piece*>(vector)[piece];
  }

 private:
  const uint4* own_;
};

// Larger codebooks stay where they are, and most reads go to L2.
template <class S>
class CachedTable {
 public:
  static constexpr int kSharedBytes = 0;

  __device__ CachedTable(const AqlmWeight& weight, uint4* /*shared*/, int /*reader*/)
      : vectors_(static_cast<const uint4*>(weight.codebooks)), entries_(weight.entries) {}

  __device__ static void fill(const AqlmWeight& /*weight*/, uint4* /*shared*/, int /*threads*/) {}

  template <class Piece>
  __device__ Piece read(int book, uint32_t code, int part, int piece) const {
    const uint32_t entry = book * entries_ + (code & (entries_ - 1));
    return reinterpret_cast<const Piece*>(vectors_ + entry * S::kEntryVectors + part)[piece];
  }

 private:
  const uint4* vectors_;
  uint32_t entries_;
};

template <class S>
using TableFor = std::conditional_t<S::kCodeBytes == 1, CopiedTable<S>, CachedTable<S>>;

// Piece `piece` of one of a unit's vectors, unscaled. The entries are added in T.
template <class T, class S, int Words, class Table, class Codes>
__device__ Vector<uint32_t, Words> expand(const Table& table, const Codes& unit, int vector,
                                          int piece = 0) {
  using Piece = Vector<uint32_t, Words>;
  const auto read = [&](int book) {
    return table.template read<Piece>(book, S::code(unit, vector, book), vector % S::kEntryVectors,
                                      piece);
  };
  Piece sum = read(0);
#pragma unroll
  for (int book = 1; book < S::kBooks; ++book) {
    const Piece next = read(book);
#pragma unroll
    for (int i = 0; i < Words; ++i)
      sum[i] = as_word(__hadd2(as_pair<T>(sum[i]), as_pair<T>(next[i])));
  }
  return sum;
}

}  // namespace opkiln::ops::aqlm
