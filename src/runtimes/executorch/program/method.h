#pragma once

#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/executor/program.h>

#include <memory>
#include <optional>
#include <vector>

#include "runtimes/executorch/program/memory.h"
#include "runtimes/executorch/program/value.h"

namespace opkiln::executorch_runtime {

// One of ExecuTorch's methods with its memory. It takes and gives contiguous tensors, whatever
// order the program keeps them in. Call it under a Guard, which has the reason for an error.
class Method {
 public:
  using Arenas = std::vector<std::shared_ptr<Pages>>;

  Method(const ::executorch::runtime::MethodMeta& meta, Arenas arenas, ScratchAllocator& scratch);

  ::executorch::runtime::Error load(const ::executorch::runtime::Program& program,
                                    ::executorch::runtime::EventTracer* tracer);

  const Arenas& arenas() const { return arenas_; }

  // Before the first run, each tensor has its largest shape.
  std::vector<Value> inputs() const;
  std::vector<Value> outputs();

  // The inputs must have been checked.
  ::executorch::runtime::Error run(const std::vector<Value>& inputs);

 private:
  ::executorch::runtime::Error set_input(size_t index, const Value& input);

  ::executorch::runtime::MethodMeta meta_;
  Arenas arenas_;
  std::vector<::executorch::runtime::Span<uint8_t>> spans_;
  ::executorch::runtime::HierarchicalAllocator planned_;
  ::executorch::extension::MallocMemoryAllocator tables_;
  ::executorch::runtime::MemoryManager memory_;
  std::vector<Pages> unplanned_outputs_;
  std::vector<std::vector<char>> copies_;  // Of this run's tensors, in the other order.
  std::optional<::executorch::runtime::Method> method_;
};

}  // namespace opkiln::executorch_runtime
