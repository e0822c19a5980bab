#include <algorithm>
#include <cmath>

#include "opkiln/op.h"

namespace opkiln::ops {
namespace {

struct PasteArgs {
  TensorView masks;
  TensorView boxes;
  int64_t height = 0;
  int64_t width = 0;
  int64_t padding = 0;
  TensorView pasted;
};

// The two cells of a padded mask between which a pixel lies.
struct Between {
  int64_t low;
  int64_t high;
  float fraction;
};

// A box along one axis, grown as its mask is by the padding, and cut to whole pixels.
class Extent {
 public:
  Extent(const PasteArgs& args, int64_t box, int axis)
      : cells_(args.masks.size(2) + 2 * args.padding) {
    const float low = load_float(args.boxes.data, args.boxes.dtype, 4 * box + axis);
    const float high = load_float(args.boxes.data, args.boxes.dtype, 4 * box + axis + 2);
    const double growth = static_cast<double>(cells_) / static_cast<double>(args.masks.size(2));
    const float half = (high - low) * 0.5F * static_cast<float>(growth);
    const float centre = (high + low) * 0.5F;
    if (!(std::abs(centre) + std::abs(half) < 0x1p60F)) return;
    first_ = static_cast<int64_t>(centre - half);
    const int64_t after = static_cast<int64_t>(centre + half) + 1;
    scale_ = static_cast<float>(cells_) / static_cast<float>(std::max<int64_t>(after - first_, 1));
    begin = std::max<int64_t>(first_, 0);
    end = std::min(after, axis == 0 ? args.width : args.height);
  }

  Between operator[](int64_t pixel) const {
    const float position =
        std::max(scale_ * (static_cast<float>(pixel - first_) + 0.5F) - 0.5F, 0.0F);
    const int64_t low = std::min(static_cast<int64_t>(position), cells_ - 1);
    return {low, std::min(low + 1, cells_ - 1), position - static_cast<float>(low)};
  }

  // The pixels of the picture that it covers.
  int64_t begin = 0;
  int64_t end = 0;

 private:
  int64_t cells_;
  int64_t first_ = 0;
  float scale_ = 0;
};

float mix(float low, float high, float fraction) { return (1 - fraction) * low + fraction * high; }

// `columns` has room for a row of the picture, and `line` for one of the padded mask.
template <class T>
void paste(const PasteArgs& args, int64_t box, Between* columns, float* line) {
  const int64_t side = args.masks.size(2);
  const auto cell = [&](int64_t row, int64_t column) -> float {
    row -= args.padding;
    column -= args.padding;
    const bool is_inside = row >= 0 && row < side && column >= 0 && column < side;
    return is_inside ? float{args.masks.as<T>()[(box * side + row) * side + column]} : 0.0F;
  };
  T* picture = args.pasted.as<T>() + box * args.height * args.width;
  std::fill_n(picture, args.height * args.width, T(0.0F));
  const Extent across(args, box, 0);
  const Extent down(args, box, 1);
  for (int64_t x = across.begin; x < across.end; ++x) columns[x] = across[x];
  for (int64_t y = down.begin; y < down.end; ++y) {
    const Between rows = down[y];
    for (int64_t at = 0; at < side + 2 * args.padding; ++at) {
      line[at] = mix(cell(rows.low, at), cell(rows.high, at), rows.fraction);
    }
    for (int64_t x = across.begin; x < across.end; ++x) {
      const Between& at = columns[x];
      picture[y * args.width + x] = T(mix(line[at.low], line[at.high], at.fraction));
    }
  }
}

Status paste_masks(const PasteArgs& args, Context& context) {
  const int64_t cells = round_up(args.masks.size(2) + 2 * args.padding, 16);
  Between* columns = nullptr;
  float* lines = nullptr;
  OPKILN_TRY(context.scratch(columns, args.width * context.threads()));
  OPKILN_TRY(context.scratch(lines, cells * context.threads()));
  const auto run = visit_float(args.masks.dtype, [](auto zero) { return &paste<decltype(zero)>; });
  context.parallel_for(args.masks.size(0), [&](int64_t box, int worker) {
    run(args, box, columns + worker * args.width, lines + worker * cells);
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_paste_masks, PasteArgs) {
  constexpr int64_t kMaxSide = 1 << 20;
  op.doc("Stretches each of Mask R-CNN's masks over its box, in a picture of zeros.");
  op.input(&PasteArgs::masks, "masks", "[K, 1, M, M]", kFloats, "A small mask for each box.");
  op.input(&PasteArgs::boxes, "boxes", "[K, 4]", kFloats,
           "Rows of (x1, y1, x2, y2). One that is not finite gives zeros.")
      .constant();
  op.scalar(&PasteArgs::height, "height", "The picture's.").range(0, kMaxSide).symbolic();
  op.scalar(&PasteArgs::width, "width", "The picture's.").range(0, kMaxSide).symbolic();
  op.scalar(&PasteArgs::padding, "padding", "The cells of zeros around a mask.").range(0, 1024);
  op.output(&PasteArgs::pasted, "pasted", "[K, 1, height, width]", dtype_of("masks"),
            "A picture for each box.");
  op.kernel(Device::kCpu, paste_masks);
}

}  // namespace opkiln::ops
