#pragma once

#include <executorch/extension/module/module.h>

#include <map>
#include <string>
#include <vector>

#include "memory.h"
#include "profiler.h"

namespace opkiln::run {

using ::executorch::runtime::EValue;

// A memory-mapped .pte. Every failure is a std::runtime_error that names the file.
class Program {
 public:
  Program(const std::string& path, bool profiles);

  const std::string& path() const { return path_; }
  bool has_method(const std::string& method);
  ::executorch::runtime::MethodMeta load(const std::string& method);

  // Says that most of a loaded method's tensors will be written.
  void expect_full_use(const std::string& method) {
    memory_by_method_.at(method).expect_full_use();
  }

  // The outputs last until the next call.
  std::vector<EValue> run(const std::string& method, const std::vector<EValue>& inputs);

  // What a constant method returns, or "" if the program has none of that name.
  std::string text_constant(const std::string& method);

  // The time of each op since the last call, if the program profiles.
  std::vector<OpTime> take_profile();

 private:
  std::string path_;
  std::map<std::string, PlannedMemory> memory_by_method_;
  ::executorch::extension::Module module_;
};

// ExecuTorch would also report routine events, such as a change of threads, on standard error.
void log_only_failures();

// Call it before the first program is loaded.
void set_thread_count(int threads);
int thread_count();

}  // namespace opkiln::run
