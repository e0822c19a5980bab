// A warp takes one head of one query, and its teams take turns at the points of each level.
#include "kernels/cuda/divisor.cuh"
#include "ops/bilinear_gather.cuh"
#include "ops/ms_deform_attn/ms_deform_attn.h"

namespace opkiln::ops {
namespace {

using cuda::Divisor;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * cuda::kWarpSize;

struct Problem {
  Problem(const DeformAttnArgs& args, int width)
      : sides(args.spatial_shapes.as<int64_t>()),
        locations(args.locations),
        weights(args.weights),
        rows(args.rows()),
        levels(args.weights.size(3)),
        points(args.weights.size(4)),
        pixels(args.pixels()),
        packets(args.depth() / width),
        queries(args.queries()),
        heads(args.heads()),
        teams(packets) {}

  __device__ Level level_after(Level level, int index) const {
    return level.next(sides[2 * index], sides[2 * index + 1], pixels);
  }

  template <class Real>
  __device__ BilinearPoint<Real> point_at(Level level, int64_t point) const {
    return level.point_at(locations.get<Real>(2 * point), locations.get<Real>(2 * point + 1));
  }

  // Packets from one pixel of `value` to the next.
  __device__ int stride() const { return heads.value() * packets; }

  const int64_t* sides;
  Reals locations;
  Reals weights;
  int rows;
  int levels;
  int points;  // In each level.
  int pixels;
  int packets;  // In each head.
  Divisor queries;
  Divisor heads;
  Teams teams;
};

// This warp's. Neighbouring warps have one head, so that they find its pixels in L1.
struct Row {
  __device__ explicit Row(const Problem& problem) {
    int rest = blockIdx.x * kWarps + threadIdx.x / cuda::kWarpSize;
    exists = rest < problem.rows;
    const int query = problem.queries.take(rest);
    plane = rest;
    const int head = problem.heads.take(rest);
    index = (int64_t{rest} * problem.queries.value() + query) * problem.heads.value() + head;
    first_packet = int64_t{rest} * problem.pixels * problem.stride() + head * problem.packets;
  }

  bool exists;
  int plane;      // Into [B, M].
  int64_t index;  // Into [B, Q, M].
  int64_t first_packet;
};

template <class T, int Width>
__global__ void __launch_bounds__(kThreads)
    attend(Problem problem, const Vector<T, Width>* value, Vector<T, Width>* output) {
  using Real = RealFor<T>;
  cuda::await_earlier_kernels();
  const Row row(problem);
  if (!row.exists) return;
  const Teams teams = problem.teams;
  for (int first = 0; first < problem.packets; first += teams.lanes()) {
    const int packet = min(first + teams.lane(), problem.packets - 1);
    Vector<Real, Width> sums = {};
    Level level = {};
    for (int index = 0; index < problem.levels; ++index) {
      level = problem.level_after(level, index);
      const auto* plane = value + row.first_packet + level.first_pixel * problem.stride() + packet;
      for (int own = teams.own(); own < problem.points; own += teams.count()) {
        const int64_t point = (row.index * problem.levels + index) * problem.points + own;
        const Real weight = problem.weights.get<Real>(point);
        Corners(problem.point_at<Real>(level, point), plane, problem.stride())
            .add_sample(sums, weight);
      }
    }
    sums = teams.sum_across(sums);
    if (teams.own() == 0 && packet == first + teams.lane()) {
      output[row.index * problem.packets + packet] = rounded<T>(sums);
    }
  }
}

// Sets the gradients of the locations and of the weights, and files each point under its cell.
template <class T, int Width>
__global__ void __launch_bounds__(kThreads)
    differentiate_points(Problem problem, const Vector<T, Width>* value,
                         const Vector<T, Width>* grad_output, Reals grad_locations,
                         Reals grad_weights, PointLists lists) {
  using Real = RealFor<T>;
  cuda::await_earlier_kernels();
  const Row row(problem);
  if (!row.exists) return;
  const Teams teams = problem.teams;
  Level level = {};
  for (int index = 0; index < problem.levels; ++index) {
    level = problem.level_after(level, index);
    const auto* plane = value + row.first_packet + level.first_pixel * problem.stride();
    for (int first = 0; first < problem.points; first += teams.count()) {
      const int own = min(first + teams.own(), problem.points - 1);
      const int64_t point = (row.index * problem.levels + index) * problem.points + own;
      const Real weight = problem.weights.get<Real>(point);
      const auto at = problem.point_at<Real>(level, point);
      SampleGradient<Real> sums = {};
#pragma unroll 1
      for (int packet = teams.lane(); packet < problem.packets; packet += teams.lanes()) {
        const auto gradient = grad_output[row.index * problem.packets + packet];
        Corners(at, plane + packet, problem.stride()).add_gradient(sums, gradient);
      }
      sums = teams.sum_within(sums);
      if (teams.lane() != 0 || own != first + teams.own()) continue;
      grad_weights.set(point, sums.sample);
      grad_locations.set(2 * point, weight * sums.slope_x * Real(level.width));
      grad_locations.set(2 * point + 1, weight * sums.slope_y * Real(level.height));
      lists.file(point, row.plane * problem.pixels + level.first_pixel, at, weight);
    }
  }
}

// For gather_pixels. Planes are [B, M].
template <class T, int Width>
struct ValueGradients {
  using Element = T;
  static constexpr int kWidth = Width;

  __device__ CellPlace place(int pixel) const {
    Level level = {};
    for (int index = 0; index < problem.levels; ++index) {
      level = problem.level_after(level, index);
      if (pixel >= level.end()) continue;
      const int within = pixel - level.first_pixel;
      return {within / level.width, within % level.width, level.width};
    }
    return {};
  }

  __device__ const Vector<T, Width>* rows(int /*plane*/, int packet) const {
    return grad_output + packet;
  }

  __device__ int row_of(int point) const { return row_points.quotient(point); }

  __device__ void store(int plane, int pixel, int packet,
                        const Vector<RealFor<T>, Width>& sums) const {
    const int head = problem.heads.take(plane);
    const int64_t first = (int64_t{plane} * pixels + pixel) * problem.stride();
    grad_value[first + head * packets + packet] = rounded<T>(sums);
  }

  Problem problem;
  const Vector<T, Width>* grad_output;
  Vector<T, Width>* grad_value;
  int packets = problem.packets;
  int row_stride = problem.packets;
  int pixels = problem.pixels;
  Divisor row_points{int64_t{problem.levels} * problem.points};
};

template <class T, int Width>
Status forward(const DeformAttnArgs& args, const cuda::Queue& queue, Vector<T, Width> /*packet*/) {
  using Packet = Vector<T, Width>;
  return queue.launch({dim3(ceil_div(args.rows(), kWarps)), kThreads}, attend<T, Width>,
                      Problem(args, Width), args.value.as<const Packet>(),
                      args.output.as<Packet>());
}

template <class T, int Width>
Status backward(const DeformAttnArgs& args, const cuda::Queue& queue, Vector<T, Width> /*packet*/) {
  using Packet = Vector<T, Width>;
  const Problem problem(args, Width);
  const auto* grad_output = args.output.as<const Packet>();
  PointLists lists;
  OPKILN_TRY(
      lists.reserve(queue.context, args.weights.numel(), args.value.rows(), sizeof(RealFor<T>)));
  OPKILN_TRY(queue.launch({dim3(ceil_div(args.rows(), kWarps)), kThreads},
                          differentiate_points<T, Width>, problem, args.value.as<const Packet>(),
                          grad_output, Reals(args.grad_locations), Reals(args.grad_weights),
                          lists));
  return sort_and_gather(
      queue, lists, ValueGradients<T, Width>{problem, grad_output, args.grad_value.as<Packet>()});
}

// Calls body(queue, packet) with the widest packet that the tensors allow.
template <class Body>
Status visit_packet(const DeformAttnArgs& args, Context& context, const Body& body) {
  OPKILN_TRY(check_fits_gpu(args));
  cuda::Queue queue{context, {}};
  OPKILN_TRY(cuda::current_features(queue.features));
  constexpr int kWide = 4;
  const bool is_wide = args.depth() % kWide == 0 &&
                       cuda::are_aligned(args.value.data, args.output.data, args.grad_value.data);
  return visit_real(args.value.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (!std::is_same_v<T, double>) {
      if (is_wide) return body(queue, Vector<T, kWide>{});
    }
    return body(queue, Vector<T, 1>{});
  });
}

Status forward_cuda(const DeformAttnArgs& args, Context& context) {
  return visit_packet(args, context,
                      [&](const auto& queue, auto packet) { return forward(args, queue, packet); });
}

Status backward_cuda(const DeformAttnArgs& args, Context& context) {
  return visit_packet(
      args, context, [&](const auto& queue, auto packet) { return backward(args, queue, packet); });
}

__global__ void write_sides(const __grid_constant__ IntList sides, int64_t* target) {
  target[threadIdx.x] = sides[threadIdx.x];
}

Status level_shapes(const LevelShapesArgs& args, Context& context) {
  if (args.sides.size == 0) return Status::success();
  return cuda::launch(context, {1, dim3(args.sides.size)}, write_sides, args.sides,
                      args.spatial_shapes.as<int64_t>());
}

}  // namespace

OPKILN_KERNELS(ms_deform_attn, DeformAttnArgs) { op.kernel(Device::kCuda, forward_cuda); }
OPKILN_KERNELS(_ms_deform_attn_backward, DeformAttnArgs) {
  op.kernel(Device::kCuda, backward_cuda);
}
OPKILN_KERNELS(_level_shapes, LevelShapesArgs) { op.kernel(Device::kCuda, level_shapes); }

}  // namespace opkiln::ops
