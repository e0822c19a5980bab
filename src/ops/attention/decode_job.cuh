// What each warp of decode_kernel does for one token, up to its share of the softmax.
#pragma once

#include <algorithm>

#include "ops/attention/decode_rows.cuh"
#include "ops/attention/head.cuh"

namespace opkiln::ops::attend {

// A warp rotates and finishes each row. The last three, the likeliest to have no row and no
// positions, have another job too.
inline constexpr int kDecodeWarps = kDecodeRows;
inline constexpr int kRunWarp = kDecodeWarps - 3;
inline constexpr int kKeyWarp = kDecodeWarps - 2;

// The warps that read the cache: as many as 64 KB have stages for.
template <int Size>
inline constexpr int kReaders = std::min(kDecodeWarps, 1024 / Size);

template <int Size>
using WholeHead = Head<Size, kMostAdjacent<Size>>;

template <int Size, class Cell>
struct Shared {
  union {
    Stage<Size, Cell> stage;
    Share<Size> shares[kDecodeRows];  // Once it has read all.
  } readers[kReaders<Size>];
  // Block b of a cluster of n finishes the rows r with r % n == b, from the n at r - b and on.
  Share<Size> of_blocks[kMostClusterBlocks];
  alignas(16) float newest[2][Size];  // The token's key and value.
  alignas(16) Queries<Size> queries;
  Barrier arrivals;
  FoundRun guess;
};

// The blocks of keys that a warp reads: all of a key head's readers take them in turn.
struct Walk {
  int slot;
  int first;
  int end;
  int start;  // Of the block at hand.
  int stride;

  __device__ Walk(const Problem& problem, const FoundRun& run, int warp, int readers)
      : slot(run.slot), stride(readers * kKeyBlock * gridDim.x) {
    const int position = run.position + run.offset;
    first = problem.first_visible(position);
    end = run.tokens == 0 || warp >= readers ? 0 : position + problem.only_reads;
    start = (first / kKeyBlock + warp * gridDim.x + blockIdx.x) * kKeyBlock;
  }

  __device__ bool has(int steps_on) const { return start + steps_on * stride < end; }
  __device__ int page(const Problem& problem, int steps_on) const {
    return has(steps_on) ? problem.page_of(slot, start + steps_on * stride) : 0;
  }
  __device__ BlockSource source(const Problem& problem, int key_head, int steps_on,
                                int page) const {
    return {problem, key_head, page, start + steps_on * stride, first, end};
  }
};

template <int Pending>
__device__ void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  __syncwarp();
}

// One warp's work for a run. Making it reads only a page's number.
template <int Size, class Cell>
class Job {
 public:
  __device__ Job(const Problem& problem, const FoundRun& run, int warp, int key_head, int head)
      : warp_(warp),
        key_head_(key_head),
        token_(problem.parts_lone_tokens ? run.first_token : blockIdx.z),
        position_(run.position + run.offset),
        has_newest_(run.tokens > 0 && !problem.only_reads),
        scale_(problem.scale_at(position_)),
        walk_(problem, run, warp, kReaders<Size>),
        page_(walk_.page(problem, 0)),
        source_(walk_.source(problem, key_head, 0, page_)),
        query_(problem, token_, Role::kQuery, head),
        newest_(problem, token_, role(), key_head) {}

  __device__ int token() const { return token_; }

  __device__ void prefetch(const Problem& problem) const {
    query_.prefetch_gains(problem);
    newest_.prefetch_gains(problem);
    if (lane() != 0 || !walk_.has(0) || !source_.is_held) return;
    const int bytes = kKeyBlock * problem.shape.pitch * sizeof(Cell);
    cuda::prefetch(static_cast<Cell*>(problem.keys) + source_.at, bytes);
    cuda::prefetch(static_cast<Cell*>(problem.values) + source_.at, bytes);
  }

  // Other blocks write the run's earlier tokens too, but this one can't wait for them.
  __device__ void append_earlier(const Problem& problem, const FoundRun& run) const {
#pragma unroll 1
    for (int offset = warp_ / 2; has_newest_ && offset < run.offset; offset += kDecodeWarps / 2) {
      WholeHead<Size> head(problem, run.first_token + offset, role(), key_head_);
      head.load(problem);
      head.rotate(problem);
      head.template round<Cell>(problem);
      const int position = run.position + offset;
      head.template append<Cell>(problem, key_head_,
                                 problem.place_in(problem.page_of(run.slot, position), position));
    }
  }

  // Starts every load. Gives the first page's number as it is now.
  __device__ int start(const Problem& problem, Shared<Size, Cell>& shared, bool has_row) {
    if (has_row) query_.load(problem);
    if (appends()) {
      newest_.load(problem);
      newest_page_ = problem.page_of(walk_.slot, position_);
    }
    const int page = walk_.page(problem, 0);
    if (walk_.has(0)) {
      shared.readers[warp_].stage.start_keys(problem, source_);
      commit_copies();
      shared.readers[warp_].stage.start_values(problem, source_);
      commit_copies();
    }
    next_page_ = walk_.page(problem, 1);
    return page;
  }
  __device__ int first_page() const { return page_; }

  __device__ void rotate(const Problem& problem, Shared<Size, Cell>& shared, bool has_row) {
    if (has_row) {
      query_.rotate(problem);
      query_.each(problem, [&](int d, float x) { shared.queries[warp_][d] = Float16(x); });
    }
    if (!appends()) return;
    newest_.rotate(problem);
    newest_.template round<Cell>(problem);
    newest_.each(problem,
                 [&](int d, float x) { shared.newest[warp_ - kKeyWarp][d] = x * newest_.step(); });
  }

  __device__ void append_newest(const Problem& problem) {
    if (!appends()) return;
    newest_.template append<Cell>(problem, key_head_, problem.place_in(newest_page_, position_));
  }

  // Each half of the next block is copied as soon as its room is free.
  __device__ void read_cache(const Problem& problem, Shared<Size, Cell>& shared) {
    Stage<Size, Cell>& stage = shared.readers[warp_].stage;
    DecodeRows<Size, Cell> rows;
#pragma unroll 1
    for (unsigned seen = source_.seen; walk_.has(0); walk_.start += walk_.stride) {
      await_copies_but<1>();
      const auto scores = rows.scores(problem, shared.queries, stage, scale_);
      __syncwarp();
      const bool has_next = walk_.has(1);
      if (has_next) {
        source_ = walk_.source(problem, key_head_, 1, next_page_);
        next_page_ = walk_.page(problem, 2);
        stage.start_keys(problem, source_);
      }
      commit_copies();
      await_copies_but<1>();
      rows.add(problem, scores, stage, seen);
      __syncwarp();
      if (has_next) stage.start_values(problem, source_);
      commit_copies();
      seen = source_.seen;
    }
    rows.leave(shared.readers[warp_].shares);
  }

  __device__ float newest_score(const Problem& problem, const Shared<Size, Cell>& shared) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Size / 32; ++i) {
      const int d = RowMix<Size>::feature_of(i / 2) + i % 2;
      sum = fmaf(shared.queries[warp_][d], shared.newest[0][d], sum);
    }
    float score = warp_sum(sum) * scale_;
    if (problem.soft_cap != 0) score = problem.capped(score);
    return has_newest_ ? score : -INFINITY;
  }

 private:
  __device__ bool appends() const { return has_newest_ && warp_ >= kKeyWarp; }
  __device__ Role role() const { return warp_ % 2 == kKeyWarp % 2 ? Role::kKey : Role::kValue; }

  int warp_;
  int key_head_;
  int token_;
  int position_;
  bool has_newest_;
  float scale_;
  Walk walk_;
  int page_;
  int next_page_ = 0;
  int newest_page_ = 0;
  BlockSource source_;
  WholeHead<Size> query_;
  WholeHead<Size> newest_;
};

}  // namespace opkiln::ops::attend
