// A thread for each element of the result.
#include "kernels/metal/runs.metal.h"

using namespace opkiln;

kernel void take_rows(device const void* x, device const long* indices, device void* y,
                      constant ulong& dtypes, constant long& rows, constant uint& width,
                      constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Floats values = {x, dtype_at(dtypes, 0)};
  const long row = indices[index / width];
  const bool exists = row >= 0 && row < rows;
  store_float(y, values.dtype, index, exists ? values[row * width + index % width] : 0.0F);
}

kernel void take_columns(device const void* x, device void* y, constant DType& dtype,
                         constant long& pitch, constant long& first, constant uint& width,
                         constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  store_float(y, dtype, index, load_float(x, dtype, index / width * pitch + first + index % width));
}

// A row that is in no run gets a run with no slot.
kernel void take_runs(device const long* tokens, device const long* runs, device const long* rows,
                      device long* kept, device long* kept_runs, constant int& listed,
                      constant long& step_tokens, constant uint& count,
                      uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const long row = rows[index];
  const bool exists = row >= 0 && row < step_tokens;
  const Run run = run_of(runs, listed, step_tokens, exists ? row : 0);
  const bool is_placed = exists && run.has(row);
  kept[index] = exists ? tokens[row] : 0;
  kept_runs[3 * long(index)] = is_placed ? run.slot : -1;
  kept_runs[3 * long(index) + 1] = is_placed ? run.position + (row - run.first_token) : 0;
  kept_runs[3 * long(index) + 2] = 1;
}

kernel void concatenate(device const void* left, device const void* right, device void* y,
                        constant ulong& dtypes, constant uint& left_width, constant uint& width,
                        constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const uint row = index / width;
  const uint column = index % width;
  const bool is_left = column < left_width;
  const Floats part = {is_left ? left : right, dtype_at(dtypes, 0)};
  const uint at = is_left ? row * left_width + column : index - (row + 1) * left_width;
  store_float(y, part.dtype, index, part[at]);
}

kernel void add(device const void* left, device const void* right, device void* y,
                constant ulong& dtypes, constant uint& count,
                uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const DType dtype = dtype_at(dtypes, 0);
  store_float(y, dtype, index, load_float(left, dtype, index) + load_float(right, dtype, index));
}

kernel void scale(device const void* x, device void* y, constant ulong& dtypes,
                  constant float& factor, constant uint& count,
                  uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  store_float(y, dtype_at(dtypes, 1), index, load_float(x, dtype_at(dtypes, 0), index) * factor);
}
