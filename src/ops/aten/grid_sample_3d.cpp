#include <cmath>
#include <utility>

#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

constexpr int64_t kNearest = 1;
constexpr int64_t kZeros = 0;
constexpr int64_t kReflection = 2;

struct GridSampleArgs {
  TensorView x;
  TensorView grid;
  int64_t interpolation_mode = 0;
  int64_t padding_mode = 0;
  bool align_corners = false;
  TensorView y;
};

template <class Real>
Real reflect(Real position, Real low, Real span) {
  if (span == 0) return 0;
  const Real distance = std::abs(position - low);
  const Real extra = std::fmod(distance, span);
  return (std::fmod(std::floor(distance / span), Real(2)) == 0 ? extra : span - extra) + low;
}

// A coordinate from -1 to 1, in voxels.
template <class Real>
Real position_of(const GridSampleArgs& args, Real coordinate, Real size) {
  Real position =
      args.align_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
  if (args.padding_mode == kReflection) {
    position = args.align_corners ? reflect(position, Real(0), size - 1)
                                  : reflect(position, Real(-0.5), size);
  }
  // In this order a NaN goes to the far border, as in ATen.
  if (args.padding_mode != kZeros) position = std::min(size - 1, std::max(position, Real(0)));
  return args.interpolation_mode == kNearest ? std::nearbyint(position) : position;
}

template <class Real>
struct Tap {
  int64_t voxel;
  Real weight;
};

// Lists the voxels that a point (x, y, z) reads, at most 8, and returns their number.
template <class Real, class T>
int find_taps(const GridSampleArgs& args, const T* point, Tap<Real>* taps) {
  taps[0] = {0, 1};
  int count = 1;
  int64_t stride = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = args.x.size(4 - axis);
    const Real position = position_of<Real>(args, point[axis], Real(size));
    if (!(position >= -1 && position < Real(size))) return 0;
    const Real low = std::floor(position);
    const auto first = static_cast<int64_t>(low);
    Tap<Real> before[4];
    std::copy_n(taps, count, before);
    const int count_before = std::exchange(count, 0);
    for (int side = 0; side < (args.interpolation_mode == kNearest ? 1 : 2); ++side) {
      if (first + side < 0 || first + side >= size) continue;
      const Real weight = side == 0 ? low + 1 - position : position - low;
      for (int at = 0; at < count_before; ++at) {
        taps[count++] = {before[at].voxel + (first + side) * stride, before[at].weight * weight};
      }
    }
    stride *= size;
  }
  return count;
}

template <class T>
void sample_points(const GridSampleArgs& args, int64_t begin, int64_t end) {
  const int64_t channels = args.x.size(1);
  const int64_t voxels = args.x.size(2) * args.x.size(3) * args.x.size(4);
  const int64_t points = args.y.size(2) * args.y.size(3) * args.y.size(4);
  for (int64_t point = begin; point < end; ++point) {
    Tap<RealFor<T>> taps[8];
    const int count = find_taps(args, args.grid.as<T>() + 3 * point, taps);
    const T* x = args.x.as<T>() + point / points * channels * voxels;
    T* y = args.y.as<T>() + point / points * channels * points + point % points;
    for (int64_t channel = 0; channel < channels; ++channel) {
      RealFor<T> sum = 0;
      for (int at = 0; at < count; ++at) {
        sum += x[channel * voxels + taps[at].voxel] * taps[at].weight;
      }
      y[channel * points] = T(sum);
    }
  }
}

Status grid_sample_3d(const GridSampleArgs& args, Context& context) {
  const auto run =
      visit_real(args.x.dtype, [](auto zero) { return &sample_points<decltype(zero)>; });
  context.parallel_ranges(args.grid.rows(), kAtenGrain / 16,
                          [&](int64_t begin, int64_t end) { run(args, begin, end); });
  return Status::success();
}

}  // namespace

OPKILN_OP(_grid_sample_3d, GridSampleArgs) {
  op.doc("Samples a volume at the points of a grid.");
  op.input(&GridSampleArgs::x, "x", "[N, C, D, H, W]", kReals, "The volumes.");
  op.input(&GridSampleArgs::grid, "grid", "[N, P, Q, R, 3]", dtype_of("x"),
           "Points (x, y, z), where the volume is from -1 to 1.");
  op.scalar(&GridSampleArgs::interpolation_mode, "interpolation_mode", "Trilinear, or nearest.")
      .range(0, kNearest);
  op.scalar(&GridSampleArgs::padding_mode, "padding_mode", "Zeros, border, or reflection.")
      .range(kZeros, kReflection);
  op.scalar(&GridSampleArgs::align_corners, "align_corners",
            "Whether -1 and 1 are the centres of the outer voxels, not their edges.");
  op.output(&GridSampleArgs::y, "y", "[N, C, P, Q, R]", dtype_of("x"), "The samples.");
  op.stands_for("aten::grid_sampler_3d");
  op.kernel(Device::kCpu, grid_sample_3d);
}

}  // namespace opkiln::ops
