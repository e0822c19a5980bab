#pragma once

#include <string>
#include <vector>

#include "opkiln/text.h"
#include "profiler.h"

namespace opkiln::run {

struct Report {
  Generation done;
  bool has_text = false;
  double load_seconds = 0;
  std::vector<OpTime> prefill_ops;
  std::vector<OpTime> decode_ops;
};

// Both are as `opkiln generate` prints them.
std::string as_json(const Report& report);
std::string as_summary(const Report& report);

}  // namespace opkiln::run
