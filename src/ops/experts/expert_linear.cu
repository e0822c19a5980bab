// The experts' products. A few pairs are streamed. More are sorted by expert, and each expert's
// are a segment for linear's own kernels, which then read its weight once.
#include <cinttypes>

#include "ops/experts/experts.cuh"
#include "quant/cuda/matmul.cuh"

namespace opkiln::ops::gpu {
namespace {

constexpr int64_t kMostPairs = int64_t{1} << 30;
constexpr int kSortThreads = 512;
constexpr int kGatherThreads = 128;

// A block for each expert. The order within an expert varies, but no product depends on its row.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const Pairs pairs, int* starts, int* places) {
  __shared__ int next;
  const int own = blockIdx.x;
  if (threadIdx.x == 0) next = 0;
  __syncthreads();
  await_earlier_kernels();
  int earlier = 0;
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs.count; pair += kSortThreads) {
    const int expert = pairs.expert_of(pair);
    earlier += expert >= 0 && expert < own ? 1 : 0;
  }
  earlier = __reduce_add_sync(kAllLanes, earlier);
  if (threadIdx.x % kWarpSize == 0) atomicAdd(&next, earlier);
  __syncthreads();
  if (threadIdx.x == 0) starts[own] = next;
  __syncthreads();
  // The last block is for the bad indices.
  const int wanted = own < pairs.expert_count ? own : -1;
  for (int pair = threadIdx.x; pair < pairs.count; pair += kSortThreads) {
    if (pairs.expert_of(pair) == wanted) places[pair] = wanted < 0 ? -1 : atomicAdd(&next, 1);
  }
}

struct Gather {
  PairInputs from;
  const int* places;            // Without them, the pairs keep their order.
  const int32_t* permutations;  // Each expert's own.
  int features;
  char* rows = nullptr;
  float* scales = nullptr;
};

// A block for each pair.
__global__ void __launch_bounds__(kGatherThreads)
    gather_kernel(const Pairs pairs, const Gather gather) {
  const Input& x = gather.from.x;
  const int64_t row_bytes = x.depth * size_of(x.dtype);
  const int row = blockIdx.x / gather.from.pairs_per_row;
  await_earlier_kernels();
  const int expert = pairs.expert_of(blockIdx.x);
  const int place = gather.places != nullptr ? gather.places[blockIdx.x] : blockIdx.x;
  if (expert < 0) return;
  const char* source = static_cast<const char*>(x.data) + row * row_bytes;
  char* target = gather.rows + place * row_bytes;
  if (threadIdx.x == 0 && gather.scales != nullptr) gather.scales[place] = gather.from.scales[row];
  if (gather.permutations == nullptr) {
#pragma unroll 2
    for (int at = threadIdx.x; at < row_bytes / sizeof(uint4); at += kGatherThreads) {
      reinterpret_cast<uint4*>(target)[at] = reinterpret_cast<const uint4*>(source)[at];
    }
    return;
  }
  const int32_t* order = gather.permutations + int64_t{expert} * gather.features;
  for (int k = threadIdx.x; k < x.depth; k += kGatherThreads) {
    const int feature = k < gather.features ? order[k] : -1;
    const bool is_inside = feature >= 0 && feature < gather.features;
    store_float(target, x.dtype, k, is_inside ? load_float(source, x.dtype, feature) : 0);
  }
}

class Product {
 public:
  Product(const ExpertLinearArgs& args, Context& context)
      : args_(args),
        queue_{context},
        weight_(args),
        pairs_{args.experts.as<int64_t>(),
               static_cast<int>(args.experts.numel()),
               static_cast<int>(args.experts.size(1)),
               static_cast<int>(args.expert_count),
               static_cast<int>(args.out_features / args.expert_count),
               Addend(args.bias)} {}

  Status run(const Epilogue& epilogue) {
    if (args_.y.numel() == 0) return Status::success();
    OPKILN_REQUIRE(args_.experts.numel() <= kMostPairs,
                   "experts must have at most %" PRId64 " elements on a GPU, got %" PRId64,
                   kMostPairs, args_.experts.numel());
    OPKILN_TRY(current_features(queue_.features));
    const bool has_sums = pairs_.count > 0 && weight_.columns > 0;
    if (has_sums) OPKILN_TRY(prepare());
    if (has_sums && can_stream(pairs_, epilogue)) {
      if (args_.permutations) OPKILN_TRY(gather(nullptr));
      return stream_pairs(queue_, weight_, pairs_, inputs_, epilogue);
    }

    Context& context = queue_.context;
    int* starts = nullptr;
    char* products = nullptr;
    const int64_t bytes = int64_t{pairs_.count} * pairs_.rows * size_of(args_.y.dtype);
    OPKILN_TRY(context.scratch(starts, pairs_.expert_count + 1 + pairs_.count));
    OPKILN_TRY(context.scratch(products, bytes));
    int* places = starts + pairs_.expert_count + 1;
    OPKILN_TRY(queue_.launch({pairs_.expert_count + 1U, kSortThreads}, sort_kernel, pairs_, starts,
                             places));
    if (has_sums) {
      OPKILN_TRY(gather(places));
      inputs_.x.segments = {starts, pairs_.expert_count, pairs_.rows};
      quant::gpu::Output sorted{products, args_.y.dtype, pairs_.count, pairs_.rows};
      sorted.token_scales = inputs_.scales;
      OPKILN_TRY(quant::gpu::multiply_segments(queue_, weight_, inputs_.x, sorted));
    } else {
      OPKILN_TRY(check(cudaMemsetAsync(products, 0, bytes, stream(context)), "clear the products"));
    }
    return finish_products(queue_, products, places, pairs_, epilogue);
  }

 private:
  Status prepare() {
    float* scales = nullptr;
    if (args_.activations == quant::Activations::kInt8PerToken) {
      OPKILN_TRY(queue_.context.scratch(scales, args_.x.rows()));
    }
    inputs_.scales = scales;
    inputs_.pairs_per_row = args_.x.rank == 2 ? pairs_.top_k : 1;
    OPKILN_TRY(quant::gpu::align_weight(queue_.context, weight_));
    return quant::gpu::prepare_input(queue_, args_.x, weight_, scales, inputs_.x);
  }

  // Gives each pair a row of its own.
  Status gather(const int* places) {
    const Input x = inputs_.x;
    Gather job{inputs_, places, args_.permutations ? args_.permutations->as<int32_t>() : nullptr,
               weight_.columns};
    OPKILN_TRY(queue_.context.scratch(job.rows, size_of(x.dtype) * x.depth * pairs_.count));
    if (inputs_.scales != nullptr) OPKILN_TRY(queue_.context.scratch(job.scales, pairs_.count));
    inputs_ = {{job.rows, x.dtype, pairs_.count, x.depth}, job.scales, 1};
    return queue_.launch({static_cast<unsigned>(pairs_.count), kGatherThreads}, gather_kernel,
                         pairs_, job);
  }

  const ExpertLinearArgs& args_;
  Queue queue_;
  quant::PackedWeight weight_;
  const Pairs pairs_;
  PairInputs inputs_ = {};
};

Status expert_linear_cuda(const ExpertLinearArgs& args, Context& context) {
  return Product(args, context).run(Epilogue(args.y));
}

Status gate_cuda(const ExpertLinearGateArgs& args, Context& context) {
  return Product(args, context)
      .run(args.gate == ExpertGate::kClamped
               ? Epilogue(ClampedSwigluArgs{{}, args.slope, args.limit, args.y})
               : Epilogue(args.y, static_cast<GateActivation>(args.gate)));
}

Status mix_cuda(const ExpertLinearMixArgs& args, Context& context) {
  return Product(args, context)
      .run(Epilogue(MixExpertsArgs{{}, args.shares, args.shared, args.shared_share, args.y}));
}

}  // namespace

OPKILN_KERNELS(_expert_linear, ExpertLinearArgs) { op.kernel(Device::kCuda, expert_linear_cuda); }

OPKILN_KERNELS(_expert_linear_gate, ExpertLinearGateArgs) { op.kernel(Device::kCuda, gate_cuda); }

OPKILN_KERNELS(_expert_linear_mix, ExpertLinearMixArgs) { op.kernel(Device::kCuda, mix_cuda); }

}  // namespace opkiln::ops::gpu
