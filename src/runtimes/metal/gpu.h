// All that the ExecuTorch hosts ask of Metal. gpu.cpp implements it, and so does the emulator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "opkiln/metal.h"

namespace opkiln::metal::gpu {

// Null if there is a GPU that can run the shaders and shares the CPU's memory.
const char* why_unavailable();

// Libraries and pipelines last as long as the process.
Status compile(const Shader& shader, void*& library);
Status link(void* library, const char* kernel, void*& pipeline);

// Whole pages of the process's memory, which the GPU uses in place.
struct Pages {
  char* first;
  size_t bytes;
};

Status wrap(const Pages& pages, void*& buffer);
void release(void* buffer);

struct Binding {
  void* buffer;
  int64_t offset;  // In bytes. With no buffer, this is the value itself.
};

struct Command {
  void* pipeline;
  Grid grid;
  std::vector<Binding> bindings;
};

// Runs the commands one after another, in one command buffer, and waits for the last.
Status submit(const std::vector<Command>& commands);

}  // namespace opkiln::metal::gpu
