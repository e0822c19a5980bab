// Program, for python/opkiln/_executorch/program.py to reach through ctypes.
//
// Values travel as 64-bit words: the index of the alternative in Value, then for a tensor its
// dtype, address, rank and sizes; for a string its address and length; for a number its bits.
#include <cstring>

#include "runtimes/executorch/program/program.h"

namespace opkiln::executorch_runtime {
namespace {

enum Kind : uint8_t { kNone, kTensor, kInt, kFloat, kBool, kText };

// These last until the thread's next call.
thread_local std::vector<int64_t> reply;
thread_local std::string failure;

// NOLINTBEGIN(performance-no-int-to-ptr)
Value read_value(const int64_t*& word) {
  const int64_t kind = *word++;
  if (kind == kNone) return {};
  if (kind == kTensor) {
    Tensor tensor = {static_cast<::executorch::aten::ScalarType>(word[0]),
                     Shape(word + 3, word + 3 + word[2]), reinterpret_cast<const void*>(word[1])};
    word += 3 + word[2];
    return tensor;
  }
  const int64_t bits = *word++;
  if (kind == kInt) return bits;
  if (kind == kBool) return bits != 0;
  if (kind == kText) return std::string_view(reinterpret_cast<const char*>(bits), *word++);
  double number = 0;
  std::memcpy(&number, &bits, sizeof(number));
  return number;
}
// NOLINTEND(performance-no-int-to-ptr)

std::vector<Value> read_values(const int64_t* words, size_t count) {
  std::vector<Value> values;
  for (const int64_t* end = words + count; words < end;) values.push_back(read_value(words));
  return values;
}

void write_value(const Value& value) {
  const auto add = [](auto... words) { (reply.push_back(words), ...); };
  add(value.index());
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    add(static_cast<int64_t>(tensor->type), reinterpret_cast<intptr_t>(tensor->data),
        tensor->shape.size());
    reply.insert(reply.end(), tensor->shape.begin(), tensor->shape.end());
  } else if (const auto* text = std::get_if<std::string_view>(&value)) {
    add(reinterpret_cast<intptr_t>(text->data()), text->size());
  } else if (const auto* real = std::get_if<double>(&value)) {
    std::memcpy(&reply.emplace_back(), real, sizeof(*real));
  } else if (value.index() != kNone) {
    add(value.index() == kInt ? std::get<int64_t>(value) : std::get<bool>(value));
  }
}

// Gives out the values that `step` returns as their address and their count of words. A failure
// is returned as text: the kind of error, the index of the input at fault or -1, and the message.
template <class Step>
const char* answer(int64_t* result, Step step) {
  try {
    const std::vector<Value> values = step();
    reply.clear();
    for (const Value& value : values) write_value(value);
    result[0] = reinterpret_cast<intptr_t>(reply.data());
    result[1] = static_cast<int64_t>(reply.size());
    return nullptr;
  } catch (const InputError& error) {
    failure =
        (error.is_of_type ? "type " : "value ") + std::to_string(error.index) + " " + error.what();
  } catch (const std::exception& error) {
    failure = std::string("other -1 ") + error.what();
  }
  return failure.c_str();
}

}  // namespace

extern "C" {

// Gives the program's address, its notice, then the names of its methods.
OPKILN_EXPORT const char* opkiln_program_open(int64_t* result, const char* path, bool maps) {
  return answer(result, [&] {
    auto* program = new Program(path, maps);
    std::vector<Value> values = {int64_t{reinterpret_cast<intptr_t>(program)},
                                 std::string_view(program->notice())};
    for (const std::string_view name : program->method_names()) values.emplace_back(name);
    return values;
  });
}

OPKILN_EXPORT const char* opkiln_program_close(Program* program) {
  delete program;
  return nullptr;
}

// Gives the number of inputs, then the outputs as export saw them.
OPKILN_EXPORT const char* opkiln_program_load(int64_t* result, Program* program,
                                              const char* method) {
  return answer(result, [&] {
    const Program::Traced& traced = program->load(method);
    std::vector<Value> values = {static_cast<int64_t>(traced.inputs.size())};
    values.insert(values.end(), traced.outputs.begin(), traced.outputs.end());
    return values;
  });
}

OPKILN_EXPORT const char* opkiln_program_run(int64_t* result, Program* program, const char* method,
                                             const int64_t* words, size_t count) {
  return answer(result, [&] { return program->run(method, read_values(words, count)); });
}

// The rest concern forward, and are as in Program.
OPKILN_EXPORT const char* opkiln_program_state_bytes(int64_t* result, Program* program) {
  return answer(result, [&] { return std::vector<Value>{program->state_bytes("forward")}; });
}

OPKILN_EXPORT const char* opkiln_program_save_state(int64_t* result, Program* program,
                                                    int64_t snapshot, int64_t bytes) {
  return answer(result, [&] {
    program->save_state("forward", snapshot, bytes);
    return std::vector<Value>();
  });
}

OPKILN_EXPORT const char* opkiln_program_restore_state(int64_t* result, Program* program,
                                                       int64_t snapshot) {
  return answer(result, [&] {
    program->restore_state("forward", snapshot);
    return std::vector<Value>();
  });
}

OPKILN_EXPORT const char* opkiln_program_can_follow(int64_t* result, Program* program,
                                                    const char* op) {
  return answer(result, [&] { return std::vector<Value>{program->can_follow("forward", op)}; });
}

OPKILN_EXPORT const char* opkiln_program_start(int64_t* result, Program* program, bool is_fed,
                                               const int64_t* words, size_t count) {
  return answer(result, [&] {
    program->start("forward", read_values(words, count), is_fed);
    return std::vector<Value>();
  });
}

OPKILN_EXPORT const char* opkiln_program_follow(int64_t* result, Program* program, const char* op,
                                                const int64_t* words, size_t count) {
  return answer(result, [&] {
    std::vector<Tensor> others;
    for (const Value& value : read_values(words, count)) others.push_back(std::get<Tensor>(value));
    program->follow("forward", op, others);
    return std::vector<Value>();
  });
}

OPKILN_EXPORT const char* opkiln_program_collect(int64_t* result, Program* program) {
  return answer(result, [&] { return std::vector<Value>{program->collect("forward")}; });
}
}

}  // namespace opkiln::executorch_runtime
