// Only the GPU knows the runs' lengths. So the kernels for short runs and for long ones are both
// launched if the step may have both, and each skips the other's.
#include "ops/gated_delta/chunks.cuh"
#include "ops/gated_delta/recurrence.cuh"

namespace opkiln::ops {
namespace {

using namespace delta;

constexpr int kFewestForChunks = 12;

template <class T>
Status take_chunks(const Queue& queue, const Problem& problem) {
  const int64_t count = problem.runs.most_pieces(problem.chunks);
  Chunk<T>* chunks = nullptr;
  OPKILN_TRY(queue.context.scratch(chunks, count * problem.heads));
  const Launch by_chunk = {dim3(count, problem.heads), kThreads};
  const dim3 by_run(problem.runs.size(), problem.heads, ceil_div(problem.value_size, kScanColumns));
  OPKILN_TRY(queue.launch(by_chunk, prepare_kernel<T>, problem, chunks));
  OPKILN_TRY(queue.launch({by_run, 2 * kThreads, kStages * sizeof(Stage<T>)}, scan_kernel<T>,
                          problem, chunks));
  return queue.launch(by_chunk, gate_kernel<T>, problem);
}

Status gated_delta_cuda(const GatedDeltaArgs& args, Context& context) {
  const int64_t tokens = args.y.size(0);
  OPKILN_TRY(RunSearch::check(tokens));
  OPKILN_REQUIRE(args.state.size(1) <= UINT16_MAX, "on CUDA, state may have at most %d heads",
                 UINT16_MAX);
  if (args.y.numel() == 0) return Status::success();
  const RunSearch runs(args.position, tokens, args.state.size(0));
  const bool is_usual = std::max(args.state.size(2), args.state.size(3)) <= kUsualSize;
  // With no more tokens than runs, it is a step of decode.
  const bool has_chunks = is_usual && args.y.dtype != DType::kFloat32 &&
                          tokens >= std::max<int64_t>(kFewestForChunks, runs.size()) &&
                          are_aligned(args.qkv.data, args.gate.data, args.norm.data, args.y.data);
  const Problem problem{runs,
                        {kChunk, has_chunks ? kFewestForChunks : INT32_MAX},
                        args.qkv.data,
                        args.gate.data,
                        args.beta_and_dt.data,
                        args.state.as<float>(),
                        args.decay_rates.as<float>(),
                        args.dt_bias.as<float>(),
                        args.norm.as<float>(),
                        args.y.data,
                        static_cast<int>(args.state.size(1)),
                        static_cast<int>(args.key_heads),
                        static_cast<int>(args.state.size(2)),
                        static_cast<int>(args.state.size(3)),
                        static_cast<float>(args.eps)};
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  if (!has_chunks || runs.size() > 1) {
    auto* kernel = visit_float(args.y.dtype, [&](auto zero) {
      using T = decltype(zero);
      return is_usual ? recurrence_kernel<T, kUsualSize> : recurrence_kernel<T, kMaxDeltaHeadSize>;
    });
    OPKILN_TRY(
        queue.launch({dim3(runs.size(), problem.heads), kRecurrenceThreads}, kernel, problem));
  }
  if (!has_chunks) return Status::success();
  return visit_half(args.y.dtype,
                    [&](auto zero) { return take_chunks<decltype(zero)>(queue, problem); });
}

}  // namespace

OPKILN_KERNELS(_gated_delta, GatedDeltaArgs) { op.kernel(Device::kCuda, gated_delta_cuda); }

}  // namespace opkiln::ops
