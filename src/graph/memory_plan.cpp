#include "graph/memory_plan.h"

#include <map>

namespace opkiln::graph {
namespace {

// For each call, the results that nothing reads after it.
std::vector<std::vector<size_t>> find_last_uses(const Graph& graph) {
  std::vector<size_t> last_call(graph.most_bytes.size());
  for (size_t index = 0; index < graph.calls.size(); ++index) {
    const Call& call = graph.calls[index];
    call.for_each_value([&](Value value) { last_call[value.number] = index; });
    for (size_t result = call.first_result; result < call.end_result; ++result) {
      last_call[result] = index;
    }
  }
  for (const Value output : graph.outputs) last_call[output.number] = graph.calls.size();

  std::vector<std::vector<size_t>> last_uses(graph.calls.size() + 1);
  for (size_t result = graph.bound_count; result < last_call.size(); ++result) {
    last_uses[last_call[result]].push_back(result);
  }
  return last_uses;
}

}  // namespace

// Every layer of a model needs the same sizes, so a freed place waits for a result of its size.
// The one freed last goes first, since it is likeliest to be in the cache.
MemoryPlan plan_memory(const Graph& graph) {
  const auto size_of = [&](size_t value) {
    return round_up(graph.most_bytes[value], MemoryPlan::kAlignment);
  };
  const std::vector<std::vector<size_t>> last_uses = find_last_uses(graph);
  MemoryPlan plan{std::vector<int64_t>(graph.most_bytes.size())};
  std::map<int64_t, std::vector<int64_t>> free_offsets;  // By size.
  for (size_t index = 0; index < graph.calls.size(); ++index) {
    const Call& call = graph.calls[index];
    for (size_t result = call.first_result; result < call.end_result; ++result) {
      std::vector<int64_t>& offsets = free_offsets[size_of(result)];
      if (offsets.empty()) {
        offsets.push_back(plan.bytes);
        plan.bytes += size_of(result);
      }
      plan.offsets[result] = offsets.back();
      offsets.pop_back();
    }
    for (const size_t ended : last_uses[index]) {
      free_offsets[size_of(ended)].push_back(plan.offsets[ended]);
    }
  }
  return plan;
}

}  // namespace opkiln::graph
