// A loaded .pte, for Python, opkiln-run and opkiln/text.h alike.
#pragma once

#include <executorch/runtime/core/event_tracer.h>

#include <memory>
#include <string>
#include <vector>

#include "opkiln/macros.h"
#include "runtimes/executorch/program/value.h"

namespace opkiln::executorch_runtime {

class Resident;

// It prints nothing. A wrong input is an InputError, and any other failure a std::runtime_error
// that names the file. One thread may use it at a time.
class OPKILN_EXPORT Program {
 public:
  // If it `maps`, the weights stay in the file. Once that is overwritten in place, each call fails,
  // and one that is under way may die of SIGBUS.
  Program(const std::string& path, bool maps, ::executorch::runtime::EventTracer* tracer = nullptr);
  ~Program();

  const std::string& path() const;
  const std::vector<std::string>& method_names() const;
  bool has_method(const std::string& method) const;

  // A sentence for the user if it doesn't run on the device that it was exported for, or "".
  const std::string& notice() const;

  // What export saw going in and coming out, with each tensor's largest shape. Don't read its data.
  struct Traced {
    std::vector<Value> inputs;
    std::vector<Value> outputs;
  };

  // A method is read from the file when it is first used, or here.
  const Traced& load(const std::string& method);

  // Says that most of a method's tensors will be written, which makes them a little quicker to
  // read. Without it, a KV cache costs only as much memory as the text has filled.
  void expect_full_use(const std::string& method);

  // Of the memory that lasts from one call of a method to the next, if export has set it apart.
  int64_t state_bytes(const std::string& method);

  // Copies the first `bytes` of that state, on its own device. A snapshot has any number, and
  // replaces the last one of that number.
  void save_state(const std::string& method, int64_t snapshot, int64_t bytes);
  void restore_state(const std::string& method, int64_t snapshot);

  // The outputs last until the method's next call.
  std::vector<Value> run(const std::string& method, const std::vector<Value>& inputs);

  // Whether a method is one graph on a GPU, behind which `op` can run there. Then the next three
  // may take the place of `run`, so that a large result such as logits never leaves the GPU.
  bool can_follow(const std::string& method, const std::string& op);
  // Launches the method. If it `is_fed`, its first input gets its values from the op's last output.
  void start(const std::string& method, const std::vector<Value>& inputs, bool is_fed = false);
  // Launches the op, on the method's result as a batch of one and then on `others`.
  void follow(const std::string& method, const std::string& op, const std::vector<Tensor>& others);
  // Waits for the op's output, which lasts until the next `follow`.
  Tensor collect(const std::string& method);

 private:
  struct Parts;
  Resident& resident(const std::string& method);

  std::unique_ptr<Parts> parts_;
};

inline constexpr int kMaxThreads = 1024;

// For every program of the process. It throws once a program has been loaded with another count.
OPKILN_EXPORT void set_thread_count(int threads);
OPKILN_EXPORT int thread_count();
// The present count, held to the performance cores and any CPU quota.
OPKILN_EXPORT int default_thread_count();

}  // namespace opkiln::executorch_runtime
