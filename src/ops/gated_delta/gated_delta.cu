// Only the GPU knows the runs' lengths. So the kernels for short runs and for long ones are both
// launched if the step may have both, and each skips the other's.
#include <algorithm>
#include "ops/gated_delta/recurrence.cuh"
#include "ops/gated_delta/scan.cuh"

namespace opkiln::ops {
namespace {

using namespace delta;

constexpr int kFewestForChunks = 8;
constexpr int kMostHeads = 1024;

template <class T>
Status take_chunks(const Queue& queue, const Problem& problem, int64_t tokens) {
  const int64_t runs = std::min<int64_t>(problem.runs.size(), tokens / kFewestForChunks) + 1;
  const int64_t count = tokens / kChunk + runs;
  Prepared<T> prepared;
  OPKILN_TRY(queue.context.scratch(prepared.chunks, count * problem.heads));
  OPKILN_TRY(queue.context.scratch(prepared.first_chunks, tokens));
  const Launch by_chunk = {dim3(count, problem.heads), kThreads};
  const dim3 by_run(runs, problem.heads, kUsualSize / kScanColumns);
  OPKILN_TRY(queue.launch(by_chunk, prepare_kernel<T>, problem, prepared));
  OPKILN_TRY(queue.launch({by_run, 2 * kThreads, kStages * sizeof(Stage<T>)}, scan_kernel<T>,
                          problem, prepared));
  return queue.launch(by_chunk, gate_kernel<T>, problem);
}

Status gated_delta_cuda(const GatedDeltaArgs& args, Context& context) {
  OPKILN_REQUIRE(args.state.size(1) <= kMostHeads, "on CUDA, state may have at most %d heads",
                 kMostHeads);
  if (args.y.numel() == 0) return Status::success();
  const int64_t tokens = args.y.size(0);
  const DeviceRuns runs(args.position, tokens);
  const int64_t element = size_of(args.y.dtype);
  const char* gate = args.gate.as<char>() + args.gate_start * element;
  const bool is_usual =
      args.state.size(2) == kUsualSize && args.state.size(3) == kUsualSize &&
      args.gate.size(1) % kEight == 0 &&
      are_aligned(args.qkv.data, gate, args.state.data, args.norm.data, args.y.data);
  // With no more tokens than runs, it is a step of decode.
  const bool has_chunks = is_usual && args.y.dtype != DType::kFloat32 &&
                          tokens >= kFewestForChunks && tokens > runs.size();
  const Problem problem{runs,
                        args.state.size(0),
                        has_chunks ? kFewestForChunks : INT32_MAX,
                        args.qkv.data,
                        gate,
                        args.beta_and_dt.as<char>() + args.beta_start * element,
                        args.gate.size(1),
                        args.beta_and_dt.size(1),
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
  if (!has_chunks || args.position.rank == 2) {
    auto* kernel = visit_native(args.y.dtype, [&](auto zero) {
      using T = decltype(zero);
      return is_usual ? recurrence_kernel<T, true> : recurrence_kernel<T, false>;
    });
    const int64_t heads = std::min<int64_t>(runs.size() + 1, tokens) * problem.heads;
    // One multiprocessor takes microseconds to move a head's state, so idle ones help.
    int parts = 1;
    while (queue.features.hopper && is_usual && parts < 4 &&
           2 * parts * heads <= queue.features.gpu.multiprocessors) {
      parts *= 2;
    }
    const Launch shape = {dim3(heads * parts), dim3(2 * problem.value_size / parts), 0, parts};
    OPKILN_TRY(queue.launch(shape, kernel, problem, parts));
  }
  if (!has_chunks) return Status::success();
  return visit_half(args.y.dtype,
                    [&](auto zero) { return take_chunks<decltype(zero)>(queue, problem, tokens); });
}

}  // namespace

OPKILN_KERNELS(_gated_delta, GatedDeltaArgs) { op.kernel(Device::kCuda, gated_delta_cuda); }

}  // namespace opkiln::ops
