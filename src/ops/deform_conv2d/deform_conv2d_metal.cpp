#include <algorithm>
#include <optional>

#include "kernels/metal/arguments.h"
#include "ops/bilinear_metal.h"
#include "ops/deform_conv2d/deform_conv2d.h"

OPKILN_METAL_SHADER(kShader, deform_conv2d);

namespace opkiln::ops {
namespace {

using metal::Int2;

// A tensor as a stack of matrices, one for each group, and maybe for each image before that.
struct Matrices {
  const TensorView& tensor;
  int64_t image = 0;
  bool is_transposed = false;
};

class Passes : DeformConv {
 public:
  Passes(const DeformConvArgs& args, Context& context)
      : DeformConv(args),
        context_(context),
        depth_(group_channels * taps),
        points_(offset_groups * taps * pixels) {}

  Status forward() {
    OPKILN_TRY(begin());
    for (int64_t image = 0; image < images; ++image) {
      OPKILN_TRY(sample(image));
      OPKILN_TRY(multiply({args.weight}, {samples_}, {args.output, image},
                          {group_outputs, pixels, depth_}, args.bias));
    }
    return Status::success();
  }

  Status backward() {
    OPKILN_TRY(begin());
    PointScratch lists;
    OPKILN_TRY(lists.reserve(context_, points_));
    const int64_t runs = ceil_div(offset_channels, 4);
    for (int64_t image = 0; image < images; ++image) {
      OPKILN_TRY(multiply({args.weight, 0, true}, {args.output, image}, {samples_},
                          {depth_, pixels, group_outputs}));
      OPKILN_TRY(launch("differentiate_points", image, points_, 1, samples_, args.grad_offset,
                        args.grad_mask, lists.keys, lists.shares));
      OPKILN_TRY(lists.sort(context_));
      OPKILN_TRY(launch("gather_pixels", image, offset_groups * height * width, runs, samples_,
                        args.grad_input, lists.keys, lists.shares, Int2(points_, runs)));
    }
    return Status::success();
  }

  Status weight_backward() {
    OPKILN_TRY(begin());
    // With no images, a product of no depth writes the zeros.
    const Sizes sizes = {group_outputs, depth_, images == 0 ? 0 : pixels};
    TensorView sums[2];  // Of the images so far, by turns.
    for (int64_t turn = 0; turn < std::min<int64_t>(images - 1, 2); ++turn) {
      OPKILN_TRY(metal::scratch(context_, sums[turn], DType::kFloat32, args.weight.numel()));
    }
    std::optional<TensorView> earlier;
    for (int64_t image = 0; image < std::max<int64_t>(images, 1); ++image) {
      if (images > 0) OPKILN_TRY(sample(image));
      const TensorView& target = image + 1 < images ? sums[image % 2] : args.grad_weight;
      OPKILN_TRY(multiply({args.output, image}, {samples_, 0, true}, {target}, sizes, {}, earlier));
      earlier = target;
    }
    return Status::success();
  }

 private:
  struct Sizes {
    int64_t rows;
    int64_t columns;
    int64_t depth;
  };

  Status begin() {
    const auto results = static_cast<double>(args.output.numel());
    OPKILN_TRY(metal::expect_work(context_, results * static_cast<double>(depth_)));
    OPKILN_REQUIRE(
        std::max({points_, offset_groups * height * width, channels * taps, outputs}) <= 1 << 30,
        "on Metal, one image can have at most 2^30 samples and pixels in all its offset groups");
    return metal::scratch(context_, samples_, DType::kFloat32, channels * taps * pixels);
  }

  // The function has `count` by `runs` threads, and takes OPKILN_IMAGE_PARAMETERS, then `own`.
  template <class... Own>
  Status launch(const char* function, int64_t image, int64_t count, int64_t runs,
                const Own&... own) const {
    const auto sides = [](const TensorView& view) { return Int2(view.size(2), view.size(3)); };
    const auto pair = [](const IntList& list) { return Int2(list[0], list[1]); };
    metal::Grid grid = metal::grid_of(count);
    grid.groups.y = runs;
    return metal::launch(
        context_, kShader, function, grid,
        {args.input, args.offset, args.mask, metal::dtypes_of(args.input, args.offset, args.mask),
         image, Int2(channels, offset_channels), sides(args.input), sides(args.offset),
         sides(args.weight), pair(args.stride), pair(args.padding), pair(args.dilation), count,
         own...});
  }

  Status sample(int64_t image) const {
    constexpr int kChannelsPerThread = 16;
    const int64_t runs = ceil_div(offset_channels, kChannelsPerThread);
    return launch("sample_points", image, points_, runs, samples_, runs);
  }

  // y = x w + bias + earlier
  Status multiply(const Matrices& x, const Matrices& w, const Matrices& y, const Sizes& sizes,
                  const std::optional<TensorView>& bias = {},
                  const std::optional<TensorView>& earlier = {}) const {
    const metal::Size tile_counts = {ceil_div(sizes.rows, tiles::kMatrixTokens),
                                     ceil_div(sizes.columns, tiles::kMatrixOutputs), groups};
    return metal::launch(
        context_, kShader, w.is_transposed ? "multiply_transposed" : "multiply_plain",
        {tile_counts, {tiles::kMatrixThreads}},
        {x.tensor, w.tensor, y.tensor, bias, earlier,
         metal::dtypes_of(x.tensor, w.tensor, y.tensor, bias, earlier),
         Int2(sizes.rows, sizes.columns), Int2(sizes.depth, x.is_transposed ? 1 : 0),
         x.image * groups, w.image * groups, y.image * groups});
  }

  Context& context_;
  int64_t depth_;   // One group's samples for a pixel.
  int64_t points_;  // Of an image.
  TensorView samples_;
};

template <Status (Passes::*Pass)()>
Status run(const DeformConvArgs& args, Context& context) {
  return (Passes(args, context).*Pass)();
}

}  // namespace

OPKILN_METAL_KERNEL(deform_conv2d, DeformConvArgs, run<&Passes::forward>)
OPKILN_METAL_KERNEL(_deform_conv2d_backward, DeformConvArgs, run<&Passes::backward>)
OPKILN_METAL_KERNEL(_deform_conv2d_weight_backward, DeformConvArgs, run<&Passes::weight_backward>)

}  // namespace opkiln::ops
