#include "kernels/metal/runs.metal.h"

using namespace opkiln;

// One channel of one run. Tokens count from the run's start, and those before it are in `history`.
struct Channel {
  Floats x;
  long first;
  long pitch;
  long width;
  bool is_gated;
  device float* history;  // Just past its end.
  bool is_fresh;

  float part(long token, int index) const { return x[first + token * pitch + index * width]; }
  float input(long token) const {
    if (token < 0) return is_fresh ? 0.0F : history[token * width];
    return is_gated ? part(token, 0) * part(token, 2) : part(token, 0);
  }
};

// A thread for each result. That of a run's first token also takes the others that read the
// history, so that it can then write it.
kernel void causal_conv(device const void* x, device const long* runs, device float* history,
                        device const float* weight, device const void* bias, device void* y,
                        constant ulong& dtypes, constant int& listed, constant long& slots,
                        constant int& taps, constant long& pitch, constant uint& width,
                        constant uint& is_gated, constant uint& count,
                        uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const DType dtype = dtype_at(dtypes, 0);
  const Floats biases = {bias, dtype_at(dtypes, 1)};
  const long row = index / width;
  const long column = index % width;
  const Run run = run_of(runs, listed, count / width, row);
  if (!run.has(row) || !run.is_good(slots, count / width)) {
    store_float(y, dtype, index, 0.0F);
    return;
  }
  const long own = row - run.first_token;
  const long last = taps - 1;
  if (own > 0 && own < last) return;
  const Channel channel = {{x, dtype},
                           run.first_token * pitch + column,
                           pitch,
                           width,
                           is_gated != 0,
                           history + (run.slot + 1) * last * width + column,
                           run.position == 0};
  for (long token = own; token < (own == 0 ? min(last, run.tokens) : own + 1); ++token) {
    float sum = biases.exists() ? biases[column] : 0.0F;
    for (long tap = 0; tap < taps; ++tap) {
      sum = fma(channel.input(token + tap - last), weight[tap * width + column], sum);
    }
    store_float(
        y, dtype, (run.first_token + token) * width + column,
        channel.is_gated ? sum * channel.part(token, 1) : sum / (1.0F + precise::exp(-sum)));
  }
  for (long token = -last; token < 0 && own == 0; ++token) {
    channel.history[token * width] = channel.input(run.tokens + token);
  }
}
