#pragma once

#include <executorch/runtime/core/event_tracer.h>

#include <map>
#include <string>
#include <vector>

#include "text/session/clock.h"

namespace opkiln::run {

using text::Clock;
using text::seconds_since;

struct OpTime {
  std::string op;
  int64_t calls = 0;
  double seconds = 0;
};

// Adds up the time of each kind of kernel call.
class Profiler final : public ::executorch::runtime::EventTracer {
 public:
  // Since the last call, the slowest first.
  std::vector<OpTime> take();

 private:
  using Entry = ::executorch::runtime::EventTracerEntry;
  using Logged = ::executorch::runtime::Result<bool>;
  using Tensor = ::executorch::aten::Tensor;

  Entry start_profiling(const char* name, int32_t chain, uint32_t handle) override;
  void end_profiling(Entry entry) override;

  // NOLINTBEGIN(performance-unnecessary-value-param)
  void create_event_block(const char*) override {}
  Entry start_profiling_delegate(const char*, int32_t) override { return {}; }
  void end_profiling_delegate(Entry, const void*, size_t) override {}
  void log_profiling_delegate(const char*, int32_t, et_timestamp_t, et_timestamp_t, const void*,
                              size_t) override {}
  void track_allocation(uint32_t, size_t) override {}
  uint32_t track_allocator(const char*) override { return 0; }
  Logged log_evalue(const ::executorch::runtime::EValue&,
                    ::executorch::runtime::LoggedEValueType) override {
    return false;
  }
  Logged log_intermediate_output_delegate(const char*, int32_t, const Tensor&) override {
    return false;
  }
  Logged log_intermediate_output_delegate(const char*, int32_t,
                                          ::executorch::runtime::ArrayRef<Tensor>) override {
    return false;
  }
  Logged log_intermediate_output_delegate(const char*, int32_t, const int&) override {
    return false;
  }
  Logged log_intermediate_output_delegate(const char*, int32_t, const bool&) override {
    return false;
  }
  Logged log_intermediate_output_delegate(const char*, int32_t, const double&) override {
    return false;
  }
  void set_delegation_intermediate_output_filter(
      ::executorch::runtime::EventTracerFilterBase*) override {}
  // NOLINTEND(performance-unnecessary-value-param)

  std::string op_;  // The instruction that is running.
  Clock::time_point start_;
  std::map<std::string, OpTime> totals_;
};

// A line for each op, with its share of `seconds`, and one for the time between ops.
std::string describe_profile(const std::vector<OpTime>& ops, double seconds);

}  // namespace opkiln::run
