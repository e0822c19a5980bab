#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

// Each threadgroup sorts one run in place: a key's position is the number of lower ones.
kernel void sort_runs(device ulong* keys, constant uint& count,
                      uint index [[thread_position_in_grid]]) {
  threadgroup ulong run[tiles::kRowThreads];
  const uint first = index - index % tiles::kRowThreads;
  const ulong key = index < count ? keys[index] : 0;
  run[index - first] = key;
  threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
  if (index >= count) return;
  uint position = first;
  for (uint other = 0; other < min(count - first, uint(tiles::kRowThreads)); ++other) {
    position += run[other] < key ? 1 : 0;
  }
  keys[position] = key;
}

// Merges pairs of sorted runs: each key searches the other run for the number of lower ones.
kernel void merge_runs(device const ulong* keys, device ulong* merged, constant uint& count,
                       constant uint& run_length, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const ulong key = keys[index];
  const uint other_run = min((index - index % run_length) ^ run_length, count);
  uint begin = other_run;
  uint end = min(other_run + run_length, count);
  while (begin < end) {
    const uint middle = (begin + end) / 2;
    if (keys[middle] < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  merged[index - index % (2 * run_length) + index % run_length + begin - other_run] = key;
}
