// A step's runs, as ops/runs.h describes them. No host has checked them. `listed` is how many there
// are, or 0 for a lone position, and `tokens` are the step's.
#pragma once

#include "kernels/metal/tensors.metal.h"

namespace opkiln {

struct Run {
  long slot;
  long position;
  long tokens;
  long first_token;

  bool has(long token) const { return token - first_token < tokens; }
  bool is_good(long slots, long step_tokens) const {
    return slot >= 0 && slot < slots && position >= 0 && first_token + tokens <= step_tokens;
  }
};

// The run that `token` is in, or else the last of the first `listed`.
inline Run run_of(device const long* runs, int listed, long tokens, long token) {
  Run run = {0, runs[0], listed == 0 ? tokens : 0, 0};
  for (int at = 0; at < listed && !run.has(token); ++at) {
    const long count = min(max(runs[3 * at + 2], long(0)), tokens);
    run = Run{runs[3 * at], runs[3 * at + 1], count, run.first_token + run.tokens};
  }
  return run;
}

}  // namespace opkiln
