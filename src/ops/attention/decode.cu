// A token's whole attention in one kernel, since at short contexts launches are most of its time.
// The blocks of a cluster share a key head's positions, and each rotates the queries for itself.
// The token's own key and value join at the end, from shared memory, so nothing waits for them to
// reach the cache.
#include <algorithm>

#include "ops/attention/decode_rows.cuh"
#include "ops/attention/head.cuh"

namespace opkiln::ops::attend {
namespace {

// A warp rotates and finishes each row. The last three, the likeliest to have no row and no
// positions, have another job too.
constexpr int kWarps = kDecodeRows;
constexpr int kRunWarp = kWarps - 3;
constexpr int kKeyWarp = kWarps - 2;

// The warps that read the cache: as many as 64 KB have stages for.
template <int Size>
constexpr int kReaders = std::min(kWarps, 1024 / Size);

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
    const int from = start + steps_on * stride;
    const int place = problem.place_in(page, from);
    const unsigned before_end = (1U << min(max(end - from, 0), kKeyBlock)) - 1;
    return {problem.shape.value_at(key_head, place), before_end & ~0U << max(first - from, 0),
            place != kNowhere};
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
    for (int offset = warp_ / 2; has_newest_ && offset < run.offset; offset += kWarps / 2) {
      WholeHead<Size> head(problem, run.first_token + offset, role(), key_head_);
      head.load(problem);
      head.rotate(problem);
      const int position = run.position + offset;
      head.template append<Cell>(problem, key_head_,
                                 problem.place_in(problem.page_of(run.slot, position), position));
    }
  }

  // Starts every load. Gives the first page's number as it is now.
  __device__ int start(const Problem& problem, Shared<Size, Cell>& shared, bool has_row) {
    if (has_row) query_.load(problem);
    const int page = walk_.page(problem, 0);
    if (walk_.has(0)) {
      shared.readers[warp_].stage.start_keys(problem, source_);
      commit_copies();
      shared.readers[warp_].stage.start_values(problem, source_);
      commit_copies();
    }
    next_page_ = walk_.page(problem, 1);
    if (appends()) {
      newest_.load(problem);
      newest_page_ = problem.page_of(walk_.slot, position_);
    }
    return page;
  }
  __device__ int first_page() const { return page_; }

  __device__ void rotate_query(const Problem& problem, Shared<Size, Cell>& shared) {
    query_.rotate(problem);
    query_.each(problem, [&](int d, float x) { shared.queries[warp_][d] = Float16(x); });
  }

  __device__ void append_newest(const Problem& problem, Shared<Size, Cell>& shared, bool writes) {
    if (!appends()) return;
    newest_.rotate(problem);
    newest_.template append<Cell>(problem, key_head_,
                                  writes ? problem.place_in(newest_page_, position_) : kNowhere);
    newest_.each(problem, [&](int d, float x) { shared.newest[warp_ - kKeyWarp][d] = x; });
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

template <int Size>
__device__ void store(const Problem& problem, const RowMix<Size>& row, int token, int head,
                      int split) {
  const Splits& splits = problem.splits;
  const int size = problem.shape.size;
  if (splits.count > 1) {
    const int64_t at = problem.row_at(blockIdx.z, head) * splits.count + split;
    if (lane() == 0) splits.softmaxes[at] = {row.peak, row.total};
#pragma unroll
    for (int i = 0; i < Size / 64; ++i) {
      const int d = row.feature_of(i);
      if (d < size) *reinterpret_cast<float2*>(splits.mixes + at * size + d) = row.mix[i];
    }
    return;
  }
  const float factor = problem.normalizer(row.total);
#pragma unroll
  for (int i = 0; i < Size / 64; ++i) {
    const int d = row.feature_of(i);
    if (d >= size) break;
    problem.store_pair(problem.row_at(token, head) * size + d,
                       {row.mix[i].x * factor, row.mix[i].y * factor});
  }
}

// The grid is [split and block of its cluster][eight rows, and key head][token].
// With 112 registers, it has room beside a block of the products before and after it.
template <int Size, class Cell>
__global__ void __maxnreg__(Size <= 128 ? 112 : 255)
    decode_kernel(const Problem problem, int cluster) {
  extern __shared__ __align__(128) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Size, Cell>*>(memory);
  const AttentionShape& shape = problem.shape;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int key_head = blockIdx.y % shape.key_heads;
  const int first_row = blockIdx.y / shape.key_heads * kDecodeRows;
  const int rows = min(shape.group - first_row, kDecodeRows);
  const bool has_row = warp < rows;
  const int head = key_head * shape.group + first_row + min(warp, rows - 1);
  const int rank = blockIdx.x & (cluster - 1);
  const int split = blockIdx.x >> (__ffs(cluster) - 1);
  const auto find_run = [&] { return problem.find_token(blockIdx.z, problem.parts_lone_tokens); };

  // The kernel ahead may yet change the run and its pages, so until the wait they are a guess.
  if (warp == kRunWarp) {
    const FoundRun guess = find_run();
    if (lane() == 0) shared.guess = guess;
  }
  for (int d = lane(); d < Size; d += kWarpSize) {
    shared.queries[warp][d] = Float16{};
    if (warp >= kKeyWarp) shared.newest[warp - kKeyWarp][d] = 0;
  }
#if __CUDA_ARCH__ >= 900
  if (cluster > 1) {
    if (threadIdx.x == 0) {
      const int shares = (rows - rank + cluster - 1) & -cluster;
      shared.arrivals.initialize(1);
      shared.arrivals.expect(shares * RowMix<Size>::kSentBytes);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    meet_cluster();
  }
#endif
  __syncthreads();
  FoundRun run = shared.guess;
  Job<Size, Cell> job(problem, run, warp, key_head, head);
  job.prefetch(problem);
  if (problem.sinks != nullptr) prefetch_line(problem.sinks + head);
  await_earlier_kernels();

  const int page = job.start(problem, shared, has_row);
  bool is_wrong = run.offset > 0 || (warp == kRunWarp && !(find_run() == run));
  if (has_row) job.rotate_query(problem, shared);
  if (__syncthreads_or(is_wrong || page != job.first_page())) {
    await_copies();
    run = find_run();
    job = Job<Size, Cell>(problem, run, warp, key_head, head);
    job.append_earlier(problem, run);
    __syncthreads();
    job.start(problem, shared, has_row);
    if (has_row) job.rotate_query(problem, shared);
    __syncthreads();
  }
  if (run.tokens == 0 && problem.parts_lone_tokens) return;
  job.append_newest(problem, shared, blockIdx.x == 0 && first_row == 0);
  if (warp < kReaders<Size>) job.read_cache(problem, shared);
  __syncthreads();

  if (!has_row) return;
  auto row = RowMix<Size>::template sum_of<kReaders<Size>>([&](int reader) -> auto& {
    return shared.readers[reader].shares[warp];
  });
  const int owner = warp & (cluster - 1);
#if __CUDA_ARCH__ >= 900
  if (cluster > 1) row.send(shared.of_blocks[warp - owner + rank], shared.arrivals, owner);
#endif
  if (owner != rank) return;
  const float sink = problem.sink_of(head);
  const float score = job.newest_score(problem, shared);
#if __CUDA_ARCH__ >= 900
  if (cluster > 1) {
    shared.arrivals.await(0);
    const auto of_block = [&](int block) -> auto& {
      return shared.of_blocks[warp - owner + block];
    };
    row = cluster == 8   ? RowMix<Size>::template sum_of<8>(of_block)
          : cluster == 4 ? RowMix<Size>::template sum_of<4>(of_block)
                         : RowMix<Size>::template sum_of<2>(of_block);
  }
#endif
  if (split == 0) row.add_last(score, shared.newest[1], sink);
  store(problem, row, job.token(), head, split);
}

template <int Size, class Cell>
Status decode_heads(const Queue& queue, Problem problem, int tokens) {
  const AttentionShape& shape = problem.shape;
  const Features& features = queue.features;
  const int64_t groups = shape.key_heads * ceil_div(shape.group, kDecodeRows);
  const int64_t tasks = groups * tokens;
  const int64_t positions = std::min<int64_t>(problem.context, shape.window);
  constexpr int kStep = kReaders<Size> * kKeyBlock;  // A block's positions.
  int cluster = 1;
  while (features.hopper && cluster < kMostClusterBlocks && positions > kStep / 2 * cluster &&
         tasks <= features.resident_clusters[Size <= 128 ? 1 : 0][2 * cluster - 1]) {
    cluster *= 2;
  }
  // Splits cost another kernel, so clusters do without them until they have much to read. Half of
  // Hopper's multiprocessors can take all that its memory gives.
  const int64_t least_positions = features.hopper ? 4 * kStep * cluster : kStep / 2;
  const int blocks_wanted = features.gpu.multiprocessors / (features.hopper ? 2 : 1);
  const int64_t splits = std::min(blocks_wanted / (tasks * cluster), positions / least_positions);
  OPKILN_TRY(reserve_splits(queue.context, problem, tokens, splits));
  const dim3 blocks(problem.splits.count * cluster, groups, tokens);
  OPKILN_TRY(queue.launch({blocks, kWarps * kWarpSize, sizeof(Shared<Size, Cell>), cluster},
                          decode_kernel<Size, Cell>, problem, cluster));
  return merge(queue, problem, tokens, problem.parts_lone_tokens);
}

}  // namespace

bool can_decode(const Problem& problem, int tokens) {
  constexpr int kMostGridDepth = 65535;
  const int adjacent = visit_size(problem, [](auto size) { return kMostAdjacent<size>; });
  return problem.has_aligned_caches && problem.pairs % adjacent == 0 && tokens <= kMostGridDepth;
}

Status decode(const Queue& queue, const Problem& problem, int tokens) {
  return visit_size(problem, [&](auto size) {
    return problem.has_int8_cache ? decode_heads<size, int8_t>(queue, problem, tokens)
                                  : decode_heads<size, Float16>(queue, problem, tokens);
  });
}

}  // namespace opkiln::ops::attend
