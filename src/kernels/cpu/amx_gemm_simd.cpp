// A task is up to 256 tokens by 256 outputs. For each chunk of inputs it makes a panel of weights,
// which stays in L2, and passes each block of tokens, which stays in L1, along that panel.
#include "kernels/cpu/amx_gemm.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/blocking.h"

namespace opkiln::cpu::OPKILN_SIMD {
namespace {

constexpr int64_t kMostTaskTokens = 256;
constexpr int64_t kMostTaskOutputs = 256;

class Product {
 public:
  Product(const FloatRows& x, const PairSource& weights, const std::optional<TensorView>& bias,
          const FloatRows& y, const AmxKernel& kernel)
      : x_(x), weights_(weights), bias_(bias), y_(y), kernel_(kernel) {}

  Status run(PrepareValues* prepare, Context& context) {
    cut_into_tasks(context.threads());
    const int64_t across = ceil_div(y_.columns, task_outputs_);
    const int64_t tasks = ceil_div(x_.rows, task_tokens_) * across;
    const int64_t panel_size = task_outputs_ / kAmxBlock * kAmxChunkSteps;
    const int64_t workspace = worker_pitch<AmxStep>(
        panel_size + task_tokens_ * task_outputs_ / (sizeof(AmxStep) / sizeof(float)));
    AmxStep* workspaces = nullptr;
    AmxInputs inputs(x_, task_tokens_);
    OPKILN_TRY(inputs.pack(prepare, context));
    OPKILN_TRY(
        context.scratch(workspaces, workspace * std::min<int64_t>(context.threads(), tasks)));

    context.parallel_for(tasks, [&](int64_t task, int worker) {
      AmxStep* panel = workspaces + worker * workspace;
      kernel_.begin();
      run_task(inputs, task / across * task_tokens_, task % across * task_outputs_, panel,
               reinterpret_cast<float*>(panel + panel_size), worker);
      kernel_.end();
    });
    return Status::success();
  }

 private:
  // The largest tasks that give each thread as many, and at least two, since threads that share a
  // core's tiles fall behind. Each cut of the tokens makes the weights once more, so the outputs
  // are cut first.
  void cut_into_tasks(int threads) {
    const int64_t strips = ceil_div(y_.columns, kAmxStrip);
    const int64_t down = std::max(ceil_div(x_.rows, kMostTaskTokens),
                                  std::min(threads / strips, x_.rows / (2 * kAmxBlock)));
    task_tokens_ = round_up(ceil_div(x_.rows, down), kAmxBlock);
    const int64_t tasks =
        round_up(down * ceil_div(y_.columns, kMostTaskOutputs), 2 * int64_t{threads});
    task_outputs_ = ceil_div(strips, tasks / down) * kAmxStrip;
  }

  int64_t tokens_from(int64_t first) const { return std::min(task_tokens_, x_.rows - first); }

  void run_task(const AmxInputs& inputs, int64_t first_token, int64_t first_output, AmxStep* panel,
                float* sums, int worker) const {
    const int64_t tokens = tokens_from(first_token);
    const int64_t outputs = std::min(task_outputs_, y_.columns - first_output);
    const auto sums_at = [&](int64_t token, int64_t output) {
      return sums + (output / kAmxStrip * task_tokens_ + token) * kAmxStrip + output % kAmxStrip;
    };
    const auto panel_at = [&](int64_t output) {
      return panel + output / kAmxBlock * kAmxChunkSteps;
    };
    AmxCall call{};
    // A block's calls share the prefetching of the next block.
    call.upcoming_bytes =
        static_cast<int>(round_up(ceil_div(sizeof(AmxStep), ceil_div(outputs, kAmxBlock)), 64));
    for (int64_t input = 0; input < x_.columns; input += kAmxChunk) {
      const auto depth = static_cast<int>(std::min<int64_t>(kAmxChunk, x_.columns - input));
      for (int64_t output = 0; output < outputs; output += kAmxStrip) {
        weights_.fill(first_output + output, input, depth, panel_at(output), worker);
      }
      call.steps = inputs.steps_from(input);
      call.adds = input > 0;
      for (int64_t token = 0; token < tokens; token += kAmxBlock) {
        call.x = inputs.chunk_of(first_token + token, input);
        call.is_half = tokens - token <= kAmxRows;
        call.upcoming = reinterpret_cast<uintptr_t>(call.x + call.steps);
        for (int64_t output = 0; output < outputs; output += kAmxBlock) {
          call.weights = panel_at(output);
          call.sums = sums_at(token, output);
          kernel_.multiply(call);
          call.upcoming += int64_t{call.steps} * call.upcoming_bytes;
        }
      }
    }
    for (int64_t output = 0; output < outputs; output += kAmxStrip) {
      store_sums<kAmxStrip>(sums_at(0, output), tokens, bias_, y_, first_token,
                            first_output + output);
    }
  }

  const FloatRows& x_;
  const PairSource& weights_;
  const std::optional<TensorView>& bias_;
  const FloatRows& y_;
  const AmxKernel& kernel_;
  int64_t task_tokens_ = 0;
  int64_t task_outputs_ = 0;
};

class RoundedPanels final : public PairSource {
 public:
  static constexpr int64_t kWorkspace = worker_pitch<float>(kPanelDepth * kPanelWidth);

  RoundedPanels(const PanelSource& weights, int64_t outputs, float* workspaces)
      : weights_(weights), outputs_(outputs), workspaces_(workspaces) {}

  void fill(int64_t first_output, int64_t first_input, int depth, AmxStep* steps,
            int worker) const override {
    static_assert(kPanelDepth == kAmxChunk && kAmxStrip % kPanelWidth == 0);
    float* const panel = workspaces_ + worker * kWorkspace;
    const int64_t padded = round_up(depth, kAmxDepth);
    for (int output = 0; output < kAmxStrip; output += simd::kLanes) {
      // Past the last output, any weights will do.
      if (output % kPanelWidth == 0 && first_output + output < outputs_) {
        weights_.fill(first_output + output, first_input, depth, panel);
        std::fill(panel + depth * kPanelWidth, panel + padded * kPanelWidth, 0.0F);
      }
      const auto weights = [&](int64_t d) {
        return without_payload(simd::load(panel + d * kPanelWidth + output % kPanelWidth));
      };
      for (int64_t d = 0; d < padded; d += 2) {
        simd::store(
            tile_of(steps + d / kAmxDepth, output).pairs[d / 2 % kAmxRows] + output % kAmxRows,
            pair_of(weights(d), weights(d + 1)));
      }
    }
  }

 private:
  const PanelSource& weights_;
  int64_t outputs_;
  float* workspaces_;
};

}  // namespace

Status AmxInputs::pack(PrepareValues* prepare, Context& context) {
  OPKILN_TRY(context.scratch(inputs_, ceil_div(x_.rows, kAmxBlock) * steps_));
  context.parallel_ranges(round_up(x_.rows, kAmxRows), 16384 / x_.columns,
                          [&](int64_t begin, int64_t end) {
                            for (int64_t token = begin; token < end; ++token)
                              pack_token(token, prepare);
                          });
  return Status::success();
}

// Past the last token, a tile's rows are zero.
void AmxInputs::pack_token(int64_t token, PrepareValues* prepare) const {
  const bool is_ready = x_.dtype == DType::kBFloat16 && x_.order == nullptr && prepare == nullptr;
  for (int64_t input = 0; input < x_.columns; input += kAmxChunk) {
    const int count = steps_from(input) * kAmxDepth;
    AmxStep* const steps = chunk_of(token, input);
    const auto row = [&](int k) {
      return reinterpret_cast<BFloat16*>(
          steps[k / kAmxDepth].tiles[token / kAmxRows % 2].pairs[token % kAmxRows]);
    };
    if (is_ready && token < x_.rows && input + count <= x_.columns) {
      const BFloat16* source = static_cast<const BFloat16*>(x_.data) + token * x_.columns + input;
      for (int k = 0; k < count; k += kAmxDepth) std::memcpy(row(k), source + k, 64);
      continue;
    }
    alignas(64) float values[kAmxChunk];
    x_.load(token, token < x_.rows ? input : x_.columns, count, values);
    if (prepare != nullptr) prepare(values, count);
    for (int k = 0; k < count; k += simd::kLanes) {
      simd::store(row(k) + k % kAmxDepth, simd::load(values + k));
    }
  }
}

Status amx_gemm(const FloatRows& x, PrepareValues* prepare, const PairSource& weights,
                const std::optional<TensorView>& bias, const FloatRows& y, Context& context,
                const AmxKernel& kernel) {
  return Product(x, weights, bias, y, kernel).run(prepare, context);
}

Status amx_gemm(const FloatRows& x, const PanelSource& weights,
                const std::optional<TensorView>& bias, const FloatRows& y, Context& context,
                const AmxKernel& kernel) {
  float* workspaces = nullptr;
  OPKILN_TRY(context.scratch(workspaces, RoundedPanels::kWorkspace * context.threads()));
  return amx_gemm(x, nullptr, RoundedPanels(weights, y.columns, workspaces), bias, y, context,
                  kernel);
}

}  // namespace opkiln::cpu::OPKILN_SIMD
