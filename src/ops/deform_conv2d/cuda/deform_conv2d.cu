// Each pass is a dense product with the matrix of all samples, or gives that one's gradient. The
// matrix is made once, where a fused kernel would sample again for each tile of outputs, and at a
// detector's sizes it stays in L2.
#include "ops/deform_conv2d/cuda/gemm.cuh"
#include "ops/deform_conv2d/cuda/pack.cuh"
#include "ops/deform_conv2d/cuda/samples.cuh"

namespace opkiln::ops::deform {
namespace {

// A batch has as many images as keep each buffer below this, or else one.
constexpr int64_t kMostPackets = (128 << 20) / 16;

template <class T>
class Passes : DeformConv {
 public:
  Passes(const DeformConvArgs& args, const cuda::Queue& queue)
      : DeformConv(args),
        queue_(queue),
        gemm_(queue),
        batch_(*this, kWidth),
        depth_(taps * batch_.group_packets.value()),
        padded_pixels_(round_up(pixels, kWidth)),
        output_packets_(ceil_div(group_outputs, kWidth)) {}

  Status forward() {
    Packet* weight = nullptr;
    OPKILN_TRY(reserve());
    OPKILN_TRY(queue_.context.scratch(weight, outputs * depth_));
    return for_each_batch([&] {
      OPKILN_TRY(batch_.first_image == 0
                     ? pack(queue_, dtype(), {input_packing(), weight_packing(weight)})
                     : pack(queue_, dtype(), {input_packing()}));
      constexpr int kLanes = 4;
      OPKILN_TRY(queue_.launch(sampling_grid(batch_, batch_.points(), kLanes),
                               sample_by_pixel<T, kLanes>, batch_, input_, samples_));
      Results results = {own_images(args.output), dtype(), group_outputs * pixels, pixels};
      results.run = pixels;
      results.run_stride = outputs * pixels;
      results.bias = args.bias ? args.bias->data : nullptr;
      return gemm_.multiply(
          product(depth_, stacked(weight, group_outputs, depth_), side_by_side(samples_, depth_)),
          results);
    });
  }

  Status backward() {
    Packet* weight = nullptr;
    Packet* transposed = nullptr;  // [group, tap, channel, output]
    Packet* gradient = nullptr;    // [image, pixel, group, output]
    PointLists lists;
    const int64_t columns = depth_ * kWidth;
    const int64_t row = groups * output_packets_;
    const int64_t cells = offset_groups * height * width;
    OPKILN_TRY(reserve());
    OPKILN_TRY(queue_.context.scratch(weight, outputs * depth_));
    OPKILN_TRY(queue_.context.scratch(transposed, columns * row));
    OPKILN_TRY(queue_.context.scratch(gradient, most_images_ * pixels * row));
    OPKILN_TRY(lists.reserve(queue_.context, most_images_ * pixels * offset_groups * taps,
                             most_images_ * cells, sizeof(RealFor<T>)));
    const Packing transposing = {weight,
                                 transposed,
                                 {groups, group_outputs * columns, columns * output_packets_},
                                 {columns, 1, output_packets_},
                                 {1, group_outputs, columns}};
    return for_each_batch([&] {
      const Packing gradient_packing = {own_images(args.output),
                                        gradient,
                                        {batch_.images, outputs * pixels, pixels * row},
                                        {pixels, 1, row},
                                        {groups, group_outputs, pixels}};
      if (batch_.first_image == 0) {
        OPKILN_TRY(pack(queue_, dtype(), {input_packing(), weight_packing(weight)}));
        OPKILN_TRY(pack(queue_, dtype(), {gradient_packing, transposing}));
      } else {
        OPKILN_TRY(pack(queue_, dtype(), {input_packing(), gradient_packing}));
      }
      OPKILN_TRY(gemm_.multiply(product(output_packets_, side_by_side(gradient, output_packets_),
                                        stacked(transposed, columns, output_packets_)),
                                {samples_, dtype(), columns, groups * columns}));
      lists.points = batch_.points();
      lists.cells = batch_.images * cells;
      const Teams teams(ceil_div(batch_.offset_packets, 2));
      const dim3 blocks(ceil_div(lists.points, kSampleThreads / teams.lanes()));
      OPKILN_TRY(queue_.launch({blocks, kSampleThreads}, differentiate_points<T>, batch_, teams,
                               input_, samples_, Reals(args.grad_offset), Reals(args.grad_mask),
                               lists));
      return sort_and_gather(queue_, lists,
                             InputGradients<T>{batch_, samples_, args.grad_input.as<T>()});
    });
  }

  Status weight_backward() {
    const int64_t count = args.grad_weight.numel();
    if (count == 0) return Status::success();
    if (images == 0) {
      return cuda::check(cudaMemsetAsync(args.grad_weight.data, 0, count * sizeof(T),
                                         cuda::stream(queue_.context)),
                         "clear the weight's gradient");
    }
    Packet* gradient = nullptr;  // [output, image, pixel]
    RealFor<T>* sums = nullptr;  // Of the batches so far.
    const int64_t image_packets = padded_pixels_ / kWidth;
    const int64_t columns = group_channels * taps;
    OPKILN_TRY(reserve());
    OPKILN_TRY(queue_.context.scratch(gradient, outputs * most_images_ * image_packets));
    if (most_images_ < images) OPKILN_TRY(queue_.context.scratch(sums, count));
    return for_each_batch([&] {
      const int64_t row = batch_.images * image_packets;
      const Packing gradient_packing = {own_images(args.output),
                                        gradient,
                                        {batch_.images, outputs * pixels, image_packets},
                                        {outputs, pixels, row},
                                        {1, pixels, 1}};
      OPKILN_TRY(pack(queue_, dtype(), {input_packing(), gradient_packing}));
      constexpr int kLanes = 2;
      OPKILN_TRY(queue_.launch(sampling_grid(batch_, row * kWidth * offset_groups * taps, kLanes),
                               sample_by_channel<T, kLanes>, batch_, Divisor(padded_pixels_),
                               input_, reinterpret_cast<T*>(samples_)));
      Results results = {args.grad_weight.data, dtype(), group_outputs * columns, columns};
      if (batch_.first_image > 0) results.earlier = sums;
      if (batch_.first_image + batch_.images < images) {
        results.data = sums;
        results.dtype = std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32;
      }
      return gemm_.multiply(
          product(row, stacked(gradient, group_outputs, row), stacked(samples_, columns, row)),
          results);
    });
  }

 private:
  using Packet = deform::Packet<T>;
  static constexpr int kWidth = deform::kWidth<T>;

  DType dtype() const { return args.input.dtype; }

  Status reserve() {
    const int64_t input = height * width * batch_.packets;
    const int64_t samples = padded_pixels_ * groups * depth_;
    const int64_t most = std::max({input, samples, padded_pixels_ * groups * output_packets_});
    OPKILN_REQUIRE(most <= 1 << 30 && depth_ * kWidth <= 1 << 30,
                   "on CUDA, one image and its samples can each have at most 16 GB");
    most_images_ = std::min(std::max<int64_t>(kMostPackets / most, 1), images);
    OPKILN_TRY(queue_.context.scratch(input_, most_images_ * (input + samples)));
    samples_ = input_ + most_images_ * input;
    return Status::success();
  }

  template <class Body>
  Status for_each_batch(const Body& body) {
    for (; batch_.first_image < images; batch_.first_image += batch_.images) {
      batch_.images = std::min(most_images_, images - batch_.first_image);
      OPKILN_TRY(body());
    }
    return Status::success();
  }

  T* own_images(const TensorView& tensor) const {
    return tensor.as<T>() + batch_.first_image * (tensor.numel() / images);
  }

  Packing input_packing() const {
    const int64_t plane = height * width;
    return {own_images(args.input),
            input_,
            {batch_.images, channels * plane, plane * batch_.packets},
            {plane, 1, batch_.packets},
            {channels / batch_.run, batch_.run, plane}};
  }

  // [output, tap, channel]
  Packing weight_packing(Packet* target) const {
    return {args.weight.data,
            target,
            {outputs, group_channels * taps, depth_},
            {taps, 1, batch_.group_packets.value()},
            {group_channels / batch_.run, batch_.run, taps}};
  }

  // One group's rows after another's.
  static Operand stacked(const Packet* data, int64_t rows, int64_t packets) {
    return {data, static_cast<int>(rows), packets * kWidth, rows * packets * kWidth};
  }

  // A row for each pixel of the batch, with one group's part after another's.
  Operand side_by_side(const Packet* data, int64_t packets) const {
    const auto rows = static_cast<int>(batch_.images * pixels);
    return {data, rows, groups * packets * kWidth, packets * kWidth};
  }

  Product product(int64_t packets, Operand a, Operand b) const {
    return {dtype(), batch_.groups, static_cast<int>(packets * kWidth), a, b};
  }

  const cuda::Queue& queue_;
  Gemm gemm_;
  Batch batch_;
  int64_t depth_;  // The packets of one group's samples for a pixel.
  int64_t padded_pixels_;
  int64_t output_packets_;  // In a group.
  int64_t most_images_ = 0;
  Packet* input_ = nullptr;
  Packet* samples_ = nullptr;
};

template <class Pass>
Status run(const DeformConvArgs& args, Context& context, const Pass& pass) {
  cuda::Queue queue{context, {}};
  OPKILN_TRY(cuda::current_features(queue.features));
  return visit_real(args.input.dtype,
                    [&](auto zero) { return pass(Passes<decltype(zero)>(args, queue)); });
}

Status forward(const DeformConvArgs& args, Context& context) {
  return run(args, context, [](auto passes) { return passes.forward(); });
}

Status backward(const DeformConvArgs& args, Context& context) {
  return run(args, context, [](auto passes) { return passes.backward(); });
}

Status weight_backward(const DeformConvArgs& args, Context& context) {
  return run(args, context, [](auto passes) { return passes.weight_backward(); });
}

}  // namespace

OPKILN_KERNELS(deform_conv2d, DeformConvArgs) { op.kernel(Device::kCuda, forward); }
OPKILN_KERNELS(_deform_conv2d_backward, DeformConvArgs) { op.kernel(Device::kCuda, backward); }
OPKILN_KERNELS(_deform_conv2d_weight_backward, DeformConvArgs) {
  op.kernel(Device::kCuda, weight_backward);
}

}  // namespace opkiln::ops::deform
