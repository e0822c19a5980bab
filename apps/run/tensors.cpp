#include "tensors.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "npy.h"
#include "op_libraries.h"
#include "output.h"
#include "runtimes/executorch/dtypes.h"

namespace opkiln::run {
namespace {

using executorch_runtime::InputError;
using executorch_runtime::Program;
using executorch_runtime::Shape;
using executorch_runtime::Tensor;
using executorch_runtime::Value;

template <class T>
Value read_number(const Array& array, DType dtype, size_t index) {
  if (array.dtype != dtype || array.bytes.size() != sizeof(T)) {
    throw InputError(index, std::string("must be one ") + name_of(dtype));
  }
  T value;
  std::memcpy(&value, array.bytes.data(), sizeof(T));
  return value;
}

// A number comes as an array of one element.
Value as_input(const Array& array, const Value& traced, size_t index) {
  if (std::holds_alternative<int64_t>(traced)) {
    return read_number<int64_t>(array, DType::kInt64, index);
  }
  if (std::holds_alternative<double>(traced)) {
    return read_number<double>(array, DType::kFloat64, index);
  }
  if (std::holds_alternative<bool>(traced)) return read_number<bool>(array, DType::kBool, index);
  return Tensor{executorch_runtime::to_scalar_type(array.dtype), array.shape, array.bytes.data()};
}

// Writes the output to `path` if there is one, and returns a line that says what it is.
std::string deliver(const Value& value, const std::string* path) {
  const auto deliver_array = [&](DType dtype, const Shape& shape, const void* data) {
    if (path != nullptr) write_npy(*path, dtype, shape, data);
    return name_of(dtype) + (" " + executorch_runtime::describe_shape(shape)) +
           (path != nullptr ? " in " + *path : "");
  };
  if (const auto* it = std::get_if<int64_t>(&value)) return deliver_array(DType::kInt64, {}, it);
  if (const auto* it = std::get_if<double>(&value)) return deliver_array(DType::kFloat64, {}, it);
  if (const auto* it = std::get_if<bool>(&value)) return deliver_array(DType::kBool, {}, it);
  if (const auto* it = std::get_if<Tensor>(&value)) {
    return deliver_array(executorch_runtime::from_scalar_type(it->type), it->shape, it->data);
  }
  if (path == nullptr) return "not a tensor";
  throw std::runtime_error(*path + ": this output is not a tensor or a number");
}

void check_files(const Program::Traced& traced, const Options& options) {
  if (options.outputs.size() > traced.outputs.size()) {
    throw std::runtime_error(options.program + " has " + std::to_string(traced.outputs.size()) +
                             " outputs, but --output names " +
                             std::to_string(options.outputs.size()));
  }
  if (options.inputs.size() != traced.inputs.size()) {
    throw std::runtime_error(options.program + " takes " + std::to_string(traced.inputs.size()) +
                             " inputs, got " + std::to_string(options.inputs.size()));
  }
  std::vector<std::string> sources = options.inputs;
  sources.push_back(options.program);
  for (const std::string& name : options.op_libraries) sources.push_back(find_op_library(name));
  check_outputs(options.outputs, sources);
}

}  // namespace

void run_on_tensors(Program& program, const Options& options, Profiler& profiler,
                    Clock::time_point start) {
  const Program::Traced& traced = program.load(options.method);
  const double load_seconds = seconds_since(start);
  check_files(traced, options);

  std::vector<Array> arrays;
  std::vector<Value> outputs;
  std::vector<double> times;
  try {
    std::vector<Value> inputs;
    for (const std::string& path : options.inputs) {
      const size_t index = inputs.size();
      inputs.push_back(as_input(arrays.emplace_back(read_npy(path)), traced.inputs[index], index));
    }
    for (int round = 0; round < options.repeat; ++round) {
      const Clock::time_point round_start = Clock::now();
      outputs = program.run(options.method, inputs);
      times.push_back(seconds_since(round_start));
    }
  } catch (const InputError& error) {
    throw std::runtime_error(options.inputs[error.index] + " (input " +
                             std::to_string(error.index) + ") " + error.what());
  }

  const bool is_piped = std::any_of(options.outputs.begin(), options.outputs.end(), is_stdout);
  std::FILE* report = is_piped ? stderr : stdout;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::string* path = index < options.outputs.size() ? &options.outputs[index] : nullptr;
    std::fprintf(report, "output %zu: %s\n", index, deliver(outputs[index], path).c_str());
  }
  std::fprintf(report, "load %.3f ms, first run %.3f ms", load_seconds * 1e3, times[0] * 1e3);
  if (times.size() > 1) {
    std::sort(times.begin(), times.end());
    std::fprintf(report, ", median of %zu runs %.3f ms", times.size(),
                 times[times.size() / 2] * 1e3);
  }
  std::fprintf(report, ", %d threads\n", executorch_runtime::thread_count());
  if (options.profile) {
    const double seconds = std::accumulate(times.begin(), times.end(), 0.0);
    std::fputs(describe_profile(profiler.take(), seconds).c_str(), report);
  }
}

}  // namespace opkiln::run
