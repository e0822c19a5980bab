// A token's whole attention in one kernel, since at short contexts launches are most of its time.
// The blocks of a cluster share a key head's positions, and each rotates the queries for itself.
// The token's own key and value join at the end, from shared memory, so nothing waits for them to
// reach the cache.
#include <algorithm>

#include "ops/attention/decode_job.cuh"

namespace opkiln::ops::attend {
namespace {

// For the rows, features and tokens that there aren't.
template <int Size, class Cell>
__device__ void clear_heads(Shared<Size, Cell>& shared, int warp) {
#pragma unroll
  for (int done = 0; done < Size; done += kWarpSize) {
    shared.queries[warp][done + lane()] = Float16{};
    if (warp >= kKeyWarp) shared.newest[warp - kKeyWarp][done + lane()] = 0;
  }
}

template <int Size>
__device__ void store(const Problem& problem, const RowMix<Size>& row, int token, int head,
                      int split) {
  const Splits& splits = problem.splits;
  const bool is_final = splits.count == 1;
  const int64_t at = is_final ? problem.row_at(token, head)
                              : problem.row_at(blockIdx.z, head) * splits.count + split;
  if (!is_final && lane() == 0) splits.softmaxes[at] = {row.peak, row.total};
  const float factor = is_final ? problem.normalizer(row.total) : 1;
  problem.store<Size / 64>(
      is_final, at, [](int i) { return RowMix<Size>::feature_of(i); },
      [&](int i) {
        return float2{row.mix[i].x * factor, row.mix[i].y * factor};
      });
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
  clear_heads(shared, warp);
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

  // The guess is checked beside the loads that it serves. Earlier tokens of the run are written
  // only once it is certain, so they take the slow way too.
  const DeviceRuns::Words words = warp == kRunWarp ? problem.runs.load(0) : DeviceRuns::Words{};
  const int page = job.start(problem, shared, has_row);
  job.rotate(problem, shared, has_row);
  const bool is_wrong =
      run.offset > 0 ||
      (warp == kRunWarp &&
       !(problem.find_token(blockIdx.z, problem.parts_lone_tokens, words) == run));
  if (__syncthreads_or(is_wrong || page != job.first_page())) {
    await_copies();
    run = find_run();
    job = Job<Size, Cell>(problem, run, warp, key_head, head);
    clear_heads(shared, warp);
    job.append_earlier(problem, run);
    __syncthreads();
    job.start(problem, shared, has_row);
    job.rotate(problem, shared, has_row);
    __syncthreads();
  }
  if (run.tokens == 0 && problem.parts_lone_tokens) return;
  if (blockIdx.x == gridDim.x - 1 && first_row == 0) job.append_newest(problem);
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
  // Larger while all run at once, and in any case while one long text could keep the others
  // waiting.
  while (features.hopper && cluster < kMostClusterBlocks) {
    const int resident = features.resident_clusters[Size <= 128 ? 1 : 0][2 * cluster - 1];
    if (resident == 0 || positions <= cluster * (tasks <= resident ? kStep / 2 : 48 * kStep)) break;
    cluster *= 2;
  }
  // Splits cost another kernel, so clusters do without them until they have much to read.
  const int64_t least_positions = features.hopper ? 12 * kStep * cluster : kStep / 2;
  const int64_t splits =
      std::min(features.gpu.multiprocessors / (tasks * cluster), positions / least_positions);
  OPKILN_TRY(reserve_splits(queue.context, problem, tokens, splits));
  const dim3 blocks(problem.splits.count * cluster, groups, tokens);
  OPKILN_TRY(queue.launch({blocks, kDecodeWarps * kWarpSize, sizeof(Shared<Size, Cell>), cluster},
                          decode_kernel<Size, Cell>, problem, cluster));
  return merge(queue, problem, tokens, problem.parts_lone_tokens);
}

}  // namespace

bool can_decode(const Problem& problem, int tokens) {
  constexpr int kMostGridDepth = 65535;
  const int adjacent =
      visit_cache(problem, [](auto size, auto /*cell*/) { return kMostAdjacent<size>; });
  return problem.has_aligned_caches && problem.pairs % adjacent == 0 && tokens <= kMostGridDepth;
}

Status decode(const Queue& queue, const Problem& problem, int tokens) {
  return visit_cache(problem, [&](auto size, auto cell) {
    return decode_heads<size, decltype(cell)>(queue, problem, tokens);
  });
}

}  // namespace opkiln::ops::attend
