// Chooses a kernel.
#include <cinttypes>

#include "ops/aqlm/cuda/schemes.cuh"

namespace opkiln::ops {
namespace aqlm {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 30;
constexpr int kAddThreads = 128;

// In the order of the parts, so that the bits never change.
__global__ void __launch_bounds__(kAddThreads) add_kernel(const Product product, int parts) {
  const int row = blockIdx.x * kAddThreads + threadIdx.x;
  admit_next_kernel();  // So that it can prefetch its weights while the parts are being summed.
  if (row < product.weight.rows) product.prefetch_scale(row);
  await_earlier_kernels(false);
  if (row >= product.weight.rows) return;
  float sum = 0;
#pragma unroll 16
  for (int part = 0; part < parts; ++part) sum += *product.partial(part, blockIdx.y, row);
  product.finish(blockIdx.y, row, sum);
}

bool has_tuned_kernels(const Product& product, const Gpu& gpu) {
  const AqlmWeight& weight = product.weight;
  int table_bytes = 0;
  const bool is_known = visit_scheme(
      weight, [&](auto scheme) { table_bytes = TableFor<decltype(scheme)>::kSharedBytes; });
  constexpr int kRoomForSums = 16 * 1024;
  return is_known && table_bytes + kRoomForSums <= gpu.shared_bytes &&
         product.dtype != DType::kFloat32 && weight.codebook_dtype == product.dtype &&
         weight.out_group == 1 && weight.rows % 2 == 0 && weight.columns > 0 &&
         weight.columns % kUnitColumns == 0 &&
         are_aligned(product.x, product.y, weight.codes, weight.codebooks);
}

Status forward(const Queue& queue, const Product& product) {
  const AqlmWeight& weight = product.weight;
  const bool is_tuned = has_tuned_kernels(product, queue.features.gpu);
  // A table serves one token, and an entry several. With more codebooks, entries collide in banks.
  const int most_lookups = !is_tuned ? 16 : (weight.books > 2 ? 8 : 1);
  if (product.tokens <= most_lookups && can_look_up(product, queue.features.gpu)) {
    return look_up(queue, product);
  }
  if (is_tuned) {
    const bool hopper = queue.features.hopper;
    if (product.tokens <= (hopper ? 16 / weight.code_bytes : 64)) return decode(queue, product);
    if (hopper) return prefill(queue, product);
  }
  return general_forward(queue, product);
}

Status run(Context& context, Status (&kernel)(const Queue&, const Product&),
           const AqlmWeightArgs& weight, const TensorView& x, const std::optional<TensorView>& bias,
           const TensorView& y) {
  if (y.numel() == 0) return Status::success();
  OPKILN_REQUIRE(x.rows() <= kMostTokens, "a GPU takes at most %" PRId64 " tokens, got %" PRId64,
                 kMostTokens, x.rows());
  Product product{AqlmWeight(weight), x.data, y.data, x.dtype, static_cast<int>(x.rows())};
  if (bias) {
    product.bias = bias->data;
    product.bias_dtype = bias->dtype;
  }
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return kernel(queue, product);
}

Status linear_cuda(const AqlmLinearArgs& args, Context& context) {
  return run(context, forward, args, args.input, args.bias, args.output);
}

Status backward_cuda(const AqlmBackwardArgs& args, Context& context) {
  return run(context, general_backward, args, args.grad_output, std::nullopt, args.grad_input);
}

}  // namespace

Status add_partials(const Queue& queue, const Product& product, int parts) {
  const dim3 blocks(ceil_div(product.weight.rows, kAddThreads), product.tokens);
  return queue.launch({blocks, kAddThreads}, add_kernel, product, parts);
}

}  // namespace aqlm

OPKILN_KERNELS(aqlm_linear, AqlmLinearArgs) { op.kernel(Device::kCuda, aqlm::linear_cuda); }

OPKILN_KERNELS(code2x8_lut_matmat, AqlmLinearArgs) { op.kernel(Device::kCuda, aqlm::linear_cuda); }

OPKILN_KERNELS(_aqlm_linear_backward, AqlmBackwardArgs) {
  op.kernel(Device::kCuda, aqlm::backward_cuda);
}

}  // namespace opkiln::ops
