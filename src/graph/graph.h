// A graph is data: calls of declared ops on numbered values. python/opkiln/_graph records and
// stores one, and it names no framework.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "core/operator.h"

namespace opkiln::graph {

// Values are numbered: first the bound ones, which are inputs, state and constants, then each
// call's results in turn.
struct Value {
  size_t number;
};

using Operand = std::variant<Value, std::vector<Value>, core::Scalar>;

struct Call {
  std::string op;                 // As in "opkiln::linear".
  std::vector<Operand> operands;  // Those left out at the end take their defaults.
  size_t first_result = 0;
  size_t end_result = 0;

  template <class Visit>
  void for_each_value(const Visit& visit) const {
    for (const Operand& operand : operands) {
      if (const auto* value = std::get_if<Value>(&operand)) visit(*value);
      if (const auto* list = std::get_if<std::vector<Value>>(&operand)) {
        for (const Value value : *list) visit(value);
      }
    }
  }
};

// A bound value, for a host that gives it memory of its own.
struct Binding {
  enum Role : uint8_t { kInput, kState, kConstant, kRoleCount };

  Role role = kInput;
  TensorView largest = {};  // It has no data.
  int64_t bytes = 0;
  std::string key;  // By which the runtime finds a constant's data.
};

struct Graph {
  size_t bound_count = 0;
  // For each value. Sizes come from the ops' shape rules at each run; these only limit a result's.
  std::vector<int64_t> most_bytes;
  std::vector<Call> calls;
  std::vector<Value> outputs;
  std::vector<Binding> bindings;  // For each bound value, if the stored form describes them.
};

// Reads the stored form, which python/opkiln/_graph/graph.py describes. It is safe on any bytes.
Status read_graph(const void* data, size_t size, Graph& graph);

}  // namespace opkiln::graph
