// The gradient of the planes that points sample, with no atomics. A stable sort lists the points of
// each cell, and then a few lanes for each pixel add the shares of the four cells around it, always
// in one order.
#pragma once

#include <cstdint>

#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/features.cuh"
#include "ops/bilinear.cuh"

namespace opkiln::ops {

// Cells are the pixels of one plane after another.
struct PointLists {
  // Makes room for that many, with shares of `real_bytes`. Both counts are below 2^31.
  Status reserve(Context& context, int most_points, int most_cells, int real_bytes);

  // Call it once every point has been filed.
  Status sort(const cuda::Queue& queue);

  template <class Real>
  __device__ void file(int point, int first_cell, const BilinearPoint<Real>& at,
                       Real factor) const {
    keys[0][point] = at.cell() < 0 ? cells : first_cell + at.cell();
    order[0][point] = point;
    static_cast<Vector<Real, 4>*>(shares)[point] = {
        {at.share(0, factor), at.share(1, factor), at.share(2, factor), at.share(3, factor)}};
  }

  int points = 0;  // These two may be lowered between sorts.
  int cells = 0;
  uint32_t* keys[2] = {};  // As filed, and sorted.
  uint32_t* order[2] = {};
  uint32_t* starts = nullptr;  // Of each cell's points in order[1], and of those that miss.
  void* shares = nullptr;
  char* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// Where a cell is in its plane. One that is in none has width 0.
struct CellPlace {
  int row;
  int column;
  int width;
};

inline constexpr int kGatherThreads = 256;

// A Gradients has
//   Element, kWidth, packets    its planes' channels,
//   pixels                      the cells of a plane,
//   place(pixel),
//   rows(plane, packet)         that packet of the first row of the samples' gradients,
//   row_of(point), row_stride   which row is a point's, and the packets from one to the next,
//   store(plane, pixel, packet, sums).
template <class Gradients>
__global__ void __launch_bounds__(kGatherThreads)
    gather_pixels(Gradients gradients, PointLists lists, cuda::Divisor planes, Teams teams) {
  using Real = RealFor<typename Gradients::Element>;
  cuda::await_earlier_kernels();
  int block = blockIdx.x;
  const int plane = planes.take(block);
  // From the end, where a pyramid has its coarse levels, whose long lists should start first.
  const int pixel = gradients.pixels - 1 - block * (kGatherThreads >> teams.span_shift) -
                    (threadIdx.x >> teams.span_shift);
  if (pixel < 0) return;
  const int cell = plane * gradients.pixels + pixel;
  const CellPlace place = gradients.place(pixel);

  // A cell's list follows that of the cell to its left, so each row of two is one run.
  int begin[2] = {};
  int middle[2] = {};
  int length[2] = {};
#pragma unroll
  for (int above = 0; above < 2; ++above) {
    if (place.width == 0 || place.row < above) continue;
    const uint32_t* starts = lists.starts + cell - above * place.width;
    begin[above] = starts[place.column > 0 ? -1 : 0];
    middle[above] = starts[0];
    length[above] = starts[1] - begin[above];
  }
  const int total = length[0] + length[1];

  for (int first = blockIdx.y * teams.lanes(); first < gradients.packets;
       first += gridDim.y * teams.lanes()) {
    const int packet = first + teams.lane();
    const bool has_packet = packet < gradients.packets;
    const auto* rows = gradients.rows(plane, has_packet ? packet : 0);
    Vector<Real, Gradients::kWidth> sums = {};
    for (int done = 0; done < total; done += teams.span()) {
      // Each lane looks up one point, and the teams then take them in turn.
      const int own = done + teams.lane_in_span();
      int own_row = 0;
      Real own_share = 0;
      if (own < total) {
        const bool is_above = own >= length[0];
        const int at = is_above ? begin[1] + own - length[0] : begin[0] + own;
        const int corner = (is_above ? 2 : 0) + (at < (is_above ? middle[1] : middle[0]) ? 1 : 0);
        const int point = lists.order[1][at];
        own_row = gradients.row_of(point);
        own_share = static_cast<const Real*>(lists.shares)[int64_t{point} * 4 + corner];
      }
      constexpr int kLoads = 4;
      const int count = min(total - done, teams.span());
      for (int taken = 0; taken < count; taken += kLoads * teams.count()) {
        Real shares[kLoads];
        Vector<typename Gradients::Element, Gradients::kWidth> packets[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int lane = taken + i * teams.count() + teams.own();
          const int64_t row = __shfl_sync(teams.span_mask(), own_row, lane, teams.span());
          shares[i] = __shfl_sync(teams.span_mask(), own_share, lane, teams.span());
          if (lane >= count) shares[i] = 0;
          packets[i] = load_or_zeros(rows + row * gradients.row_stride, shares[i] != 0);
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) add_weighted(sums, packets[i], shares[i]);
      }
    }
    if (total > 0) sums = teams.sum_across(sums);
    if (has_packet && teams.own() == 0) gradients.store(plane, pixel, packet, sums);
  }
}

template <class Gradients>
Status sort_and_gather(const cuda::Queue& queue, PointLists& lists, const Gradients& gradients) {
  if (lists.cells == 0) return Status::success();
  OPKILN_TRY(lists.sort(queue));
  Teams teams(gradients.packets);
  // Short lists would leave most of a warp idle.
  if (lists.points < int64_t{lists.cells} * 4) teams.span_shift = std::max(teams.shift, 3);
  const int planes = lists.cells / gradients.pixels;
  const dim3 blocks(planes * ceil_div(gradients.pixels, kGatherThreads / teams.span()),
                    std::min<int64_t>(ceil_div(gradients.packets, teams.lanes()), 64));
  return queue.launch({blocks, kGatherThreads}, gather_pixels<Gradients>, gradients, lists,
                      cuda::Divisor(planes), teams);
}

}  // namespace opkiln::ops
