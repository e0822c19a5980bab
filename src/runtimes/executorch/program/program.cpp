#include "runtimes/executorch/program/program.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "core/cpus.h"
#include "core/system_files.h"
#include "opkiln/executorch.h"
#include "runtimes/executorch/delegate.h"
#include "runtimes/executorch/program/file.h"
#include "runtimes/executorch/program/guard.h"
#include "runtimes/executorch/program/method.h"
#include "runtimes/executorch/program/resident.h"
#include "runtimes/executorch/program/signature.h"
#include "runtimes/executorch/program/verify.h"
#include "runtimes/executorch/threads.h"

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;

// With share_mutable_buffers, export puts the methods' common state in each one's second arena.
constexpr size_t kStateArena = 1;

std::atomic<int> programs_open = 0;

struct Loaded {
  std::unique_ptr<Method> method;
  Program::Traced traced;
  Signature signature;
  std::unique_ptr<Resident> resident;
  bool aborted = false;
};

void check(et::Error error, const Guard& guard) {
  if (error == et::Error::MemoryAllocationFailed) throw std::bad_alloc();
  if (error == et::Error::AccessFailed) throw std::runtime_error(guard.errors());
  if (error != et::Error::Ok) {
    throw Damaged(guard.errors().empty() ? et::to_string(error) : guard.errors());
  }
}

// Where a method runs, if not on the device that it was exported for.
std::string other_place(const et::MethodMeta& meta) {
  const auto because = [](const char* device, const char* why) {
    if (why == nullptr) return std::string();
    return std::string(" was exported for ") + device + ", but runs on the CPU: " + why;
  };
  if (meta.uses_backend(kMetalDelegate)) return because("Metal", why_not_on_metal());
  return meta.uses_backend(kCudaDelegate) ? because("CUDA", why_not_on_cuda()) : "";
}

bool is_one_call(const et::MethodMeta& meta) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // It is marked as experimental.
  return meta.num_instructions() == 1;
#pragma GCC diagnostic pop
}

cuda::Memory planned_state(const Method::Arenas& arenas) {
  if (arenas.size() <= kStateArena) return {};
  const std::shared_ptr<Pages>& pages = arenas[kStateArena];
  return {pages, reinterpret_cast<char*>(pages->data()), static_cast<int64_t>(pages->size())};
}

// Linux's count, and 0 elsewhere.
int64_t threads_of_process() {
  const std::string key = "Threads:";
  for (const std::string& line : core::read_lines("/proc/self/status")) {
    if (line.rfind(key, 0) == 0) return core::leading_number(line.substr(key.size()));
  }
  return 0;
}

// A pool that was already running stays as it is: its size may be the app's choice, and the app's
// delegates may hold on to it. ExecuTorch starts it on first use, which only its threads reveal.
void start_pool() {
  const Guard quiet;
  const int64_t before = threads_of_process();
  const int size = pool_size();
  const bool is_new = threads_of_process() - before >= size - 1;
  if (const int threads = default_thread_count(); is_new && threads < size) resize_pool(threads);
}

}  // namespace

struct Program::Parts {
  Parts(const std::string& path, bool maps, et::EventTracer* events)
      : file(path, maps), tracer(events) {}

  // Runs a step of loading, and gives each way in which it can fail the file's name.
  template <class Step>
  void loading(Step step) {
    const Guard guard;
    std::string fault;
    try {
      return step(guard);
    } catch (const std::bad_alloc&) {
      throw std::runtime_error(file.path() + " needs more memory than there is");
    } catch (const Damaged& error) {
      fault = error.what();
    } catch (const Aborted& error) {
      fault = error.what();
    } catch (const std::logic_error& error) {  // A delegate's own containers throw these.
      fault = error.what();
    }
    const Pages structure = read_structure(file);
    const std::string missing = explain_missing_operators(structure.data(), structure.size());
    const std::string damaged = file.path() + " is truncated or damaged: " + fault;
    if (missing.empty()) throw std::runtime_error(damaged);
    throw std::runtime_error((program ? file.path() + " can't be loaded:" : damaged) + "\n" +
                             missing);
  }

  void require(const Status& status) const {
    if (!status.ok()) throw std::runtime_error(file.path() + ": " + status.message());
  }

  Method::Arenas plan_memory(const et::MethodMeta& meta) {
    Method::Arenas arenas;
    for (size_t index = 0; index < meta.num_memory_planned_buffers(); ++index) {
      const int64_t size = meta.memory_planned_buffer_size(index).get();
      const bool shares = index == kStateArena && state && state->size() == size_t(size);
      arenas.push_back(shares ? state : std::make_shared<Pages>(size));
      if (index == kStateArena) state = arenas.back();
    }
    return arenas;
  }

  ProgramFile file;
  et::EventTracer* tracer;
  std::optional<et::Program> program;
  std::vector<std::string> names;
  std::string notice;
  ScratchAllocator scratch;
  std::shared_ptr<Pages> state;
  std::map<std::string, Loaded> methods;
};

Program::Program(const std::string& path, bool maps, et::EventTracer* tracer)
    : parts_(std::make_unique<Parts>(path, maps, tracer)) {
  static std::once_flag started;
  std::call_once(started, start_pool);
  parts_->loading([&](const Guard& guard) {
    verify_program(parts_->file, read_structure(parts_->file).bytes());
    auto program = et::Program::load(&parts_->file, et::Program::Verification::InternalConsistency);
    check(program.error(), guard);
    for (size_t index = 0; index < program->num_methods(); ++index) {
      const std::string& name = parts_->names.emplace_back(program->get_method_name(index).get());
      const auto meta = program->method_meta(name.c_str());
      const std::string place = meta.ok() ? other_place(*meta) : "";
      if (!place.empty()) parts_->notice = path + place;
    }
    parts_->program.emplace(std::move(*program));
  });
  ++programs_open;
}

Program::~Program() {
  const Guard quiet;
  parts_.reset();
  --programs_open;
}

const std::string& Program::path() const { return parts_->file.path(); }

const std::vector<std::string>& Program::method_names() const { return parts_->names; }

bool Program::has_method(const std::string& method) const {
  return std::count(parts_->names.begin(), parts_->names.end(), method) != 0;
}

const std::string& Program::notice() const { return parts_->notice; }

const Program::Traced& Program::load(const std::string& method) {
  const auto found = parts_->methods.find(method);
  if (found != parts_->methods.end()) return found->second.traced;
  if (!has_method(method)) {
    std::string names;
    for (const std::string& name : parts_->names) names += (names.empty() ? "" : ", ") + name;
    throw std::runtime_error(path() + " has no method named " + method + ", only " + names);
  }
  const auto description = [&](const char* constant) {
    if (method != "forward" || !has_method(constant)) return std::string();
    const std::vector<Value>& values = load(constant).outputs;
    const auto* text = values.size() == 1 ? std::get_if<std::string_view>(values.data()) : nullptr;
    return std::string(text != nullptr ? *text : "");
  };
  const std::string dimensions = description(kDimensionsMethod);
  const std::string constraints = description(kConstraintsMethod);
  parts_->loading([&](const Guard& guard) {
    const auto meta = parts_->program->method_meta(method.c_str());
    check(meta.error(), guard);
    auto loaded = std::make_unique<Method>(*meta, parts_->plan_memory(*meta), parts_->scratch);
    take_loaded_graph();
    const et::Error error = loaded->load(*parts_->program, parts_->tracer);
    const std::string ours = take_executorch_error();
    if (error == et::Error::DelegateMemoryAllocationFailed && !ours.empty()) {
      throw std::runtime_error(path() + " can't be loaded: " + ours);
    }
    check(error, guard);
    cuda::GraphHost* graph = take_loaded_graph();
    auto resident = graph != nullptr && is_one_call(*meta)
                        ? std::make_unique<Resident>(*graph)
                        : std::make_unique<Resident>(planned_state(loaded->arenas()));
    Traced traced = {loaded->inputs(), loaded->outputs()};
    Signature signature(traced.inputs, dimensions, constraints);
    parts_->methods.emplace(method, Loaded{std::move(loaded), std::move(traced),
                                           std::move(signature), std::move(resident)});
  });
  return parts_->methods.at(method).traced;
}

void Program::expect_full_use(const std::string& method) {
  load(method);
  for (const auto& arena : parts_->methods.at(method).method->arenas()) arena->prefer_huge_pages();
}

Resident& Program::resident(const std::string& method) {
  load(method);
  return *parts_->methods.at(method).resident;
}

int64_t Program::state_bytes(const std::string& method) { return resident(method).state_bytes(); }

void Program::save_state(const std::string& method, int64_t snapshot, int64_t bytes) {
  parts_->require(resident(method).save(snapshot, bytes));
}

void Program::restore_state(const std::string& method, int64_t snapshot) {
  parts_->require(resident(method).restore(snapshot));
}

bool Program::can_follow(const std::string& method, const std::string& op) {
  return resident(method).can_follow(op);
}

void Program::start(const std::string& method, const std::vector<Value>& inputs, bool is_fed) {
  const Resident::Holding holding(resident(method), is_fed);
  run(method, inputs);
}

void Program::follow(const std::string& method, const std::string& op,
                     const std::vector<Tensor>& others) {
  parts_->require(resident(method).follow(op, others));
}

Tensor Program::collect(const std::string& method) {
  Tensor output = {};
  parts_->require(resident(method).collect(output));
  return output;
}

std::vector<Value> Program::run(const std::string& method, const std::vector<Value>& inputs) {
  const size_t expected = load(method).inputs.size();
  Loaded& loaded = parts_->methods.at(method);
  const auto failure = [&](const std::string& why) { return std::runtime_error(path() + why); };
  if (inputs.size() != expected) {
    throw failure(" takes " + std::to_string(expected) + " inputs, got " +
                  std::to_string(inputs.size()));
  }
  if (loaded.aborted) throw failure(": " + method + " broke off earlier; load the program again");
  loaded.signature.check(inputs);
  parts_->file.check_mapping();
  const Guard guard;
  try {
    const et::Error error = loaded.method->run(inputs);
    parts_->file.check_mapping();
    if (error == et::Error::Ok) return loaded.method->outputs();
    const std::string ours = take_executorch_error();
    const std::string theirs = guard.errors().empty() ? et::to_string(error) : guard.errors();
    throw failure(": " + (ours.empty() ? method + " failed: " + theirs : ours));
  } catch (const Aborted& error) {
    loaded.aborted = true;
    throw failure(": " + method + " failed: " + error.what());
  }
}

void set_thread_count(int threads) {
  const Guard quiet;
  if (threads == pool_size()) return;
  if (programs_open > 0) {
    throw std::runtime_error("the number of threads can't change while a program is loaded");
  }
  if (!resize_pool(threads)) {
    throw std::runtime_error("can't start " + std::to_string(threads) + " threads");
  }
}

int default_thread_count() { return std::min(thread_count(), core::detect_cpus().thread_limit()); }

int thread_count() {
  const Guard quiet;
  return pool_size();
}

}  // namespace opkiln::executorch_runtime
