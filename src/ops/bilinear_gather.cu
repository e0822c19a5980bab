#include <cub/device/device_radix_sort.cuh>
#include <utility>

#include "ops/bilinear_gather.cuh"

namespace opkiln::ops {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) find_starts(PointLists lists) {
  cuda::await_earlier_kernels();
  const uint32_t cell = blockIdx.x * kThreads + threadIdx.x;
  if (cell > lists.cells) return;
  uint32_t begin = 0;
  for (uint32_t end = lists.points; begin < end;) {
    const uint32_t middle = (begin + end) / 2;
    if (lists.keys[1][middle] < cell) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  lists.starts[cell] = begin;
}

// Without a workspace, it only finds that one's size.
Status sort_by_cell(PointLists& lists, const Context& context) {
  int bits = 1;
  while (lists.cells >> bits != 0) ++bits;
  return cuda::check(
      cub::DeviceRadixSort::SortPairs(lists.workspace, lists.workspace_bytes, lists.keys[0],
                                      lists.keys[1], lists.order[0], lists.order[1], lists.points,
                                      0, bits, cuda::stream(context)),
      "sort the points");
}

}  // namespace

Status PointLists::reserve(Context& context, int most_points, int most_cells, int real_bytes) {
  points = most_points;
  cells = most_cells;
  OPKILN_TRY(sort_by_cell(*this, context));
  // One block, since each request costs the host as much as a launch.
  const int64_t list = round_up(int64_t{points} * sizeof(uint32_t), 256);
  const int64_t table = round_up((int64_t{cells} + 1) * sizeof(uint32_t), 256);
  char* next = nullptr;
  OPKILN_TRY(context.scratch(next, (4 + real_bytes) * list + table + workspace_bytes));
  const auto take = [&](int64_t bytes) {
    return reinterpret_cast<uint32_t*>(std::exchange(next, next + bytes));
  };
  for (uint32_t** array : {&keys[0], &keys[1], &order[0], &order[1]}) *array = take(list);
  shares = take(real_bytes * list);
  starts = take(table);
  workspace = next;
  return Status::success();
}

Status PointLists::sort(const cuda::Queue& queue) {
  if (points > 0) OPKILN_TRY(sort_by_cell(*this, queue.context));
  const dim3 blocks(ceil_div(int64_t{cells} + 1, kThreads));
  return queue.launch({blocks, kThreads}, find_starts, *this);
}

}  // namespace opkiln::ops
