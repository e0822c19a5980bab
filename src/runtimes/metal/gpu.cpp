// Every direct call to Apple's frameworks, through Apple's metal-cpp. It has never run.
#include "runtimes/metal/gpu.h"

// These define metal-cpp's selectors, which stay hidden from an app that has its own.
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#include <Foundation/Foundation.hpp>
#include <Metal/Metal.hpp>

namespace opkiln::metal::gpu {
namespace {

// Null without an Apple GPU of the M1's family or later, whose SIMD groups the shaders assume.
MTL::CommandQueue* queue() {
  static MTL::CommandQueue* const instance = []() -> MTL::CommandQueue* {
    MTL::Device* device = MTL::CreateSystemDefaultDevice();
    const bool suits = device != nullptr && device->supportsFamily(MTL::GPUFamilyApple7);
    return suits ? device->newCommandQueue() : nullptr;
  }();
  return instance;
}

NS::SharedPtr<NS::AutoreleasePool> new_pool() {
  return NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
}

NS::String* string_of(const char* text) { return NS::String::string(text, NS::UTF8StringEncoding); }

const char* reason(const NS::Error* error) {
  return error != nullptr ? error->localizedDescription()->utf8String() : "Metal gave no reason";
}

MTL::Size size_from(const Size& size) { return MTL::Size::Make(size.x, size.y, size.z); }

MTL::ComputePipelineState* pipeline_of(const Command& command) {
  return static_cast<MTL::ComputePipelineState*>(command.pipeline);
}

}  // namespace

const char* why_unavailable() {
  return queue() != nullptr ? nullptr : "there is no Apple GPU of the M1's family or later";
}

Status compile(const Shader& shader, void*& library) {
  const auto pool = new_pool();
  const auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
  // A system's default is its newest language, and those have broken others' shaders.
  options->setLanguageVersion(MTL::LanguageVersion3_1);
  // Fast math assumes that there is no NaN or infinity.
  options->setFastMathEnabled(false);
  NS::Error* error = nullptr;
  library = queue()->device()->newLibrary(string_of(shader.text), options.get(), &error);
  OPKILN_REQUIRE(library != nullptr, "can't compile %s: %s", shader.file, reason(error));
  return Status::success();
}

Status link(void* library, const char* kernel, void*& pipeline) {
  const auto pool = new_pool();
  const auto function =
      NS::TransferPtr(static_cast<MTL::Library*>(library)->newFunction(string_of(kernel)));
  OPKILN_REQUIRE(function.get() != nullptr, "its shader has no kernel named %s", kernel);
  NS::Error* error = nullptr;
  pipeline = queue()->device()->newComputePipelineState(function.get(), &error);
  OPKILN_REQUIRE(pipeline != nullptr, "can't make a pipeline for %s: %s", kernel, reason(error));
  return Status::success();
}

Status wrap(const Pages& pages, void*& buffer) {
  buffer = queue()->device()->newBuffer(pages.first, pages.bytes, MTL::ResourceStorageModeShared,
                                        nullptr);
  OPKILN_REQUIRE(buffer != nullptr, "out of memory: Metal can't map %zu bytes", pages.bytes);
  return Status::success();
}

void release(void* buffer) { static_cast<MTL::Buffer*>(buffer)->release(); }

Status submit(const std::vector<Command>& commands) {
  const auto pool = new_pool();
  // Everything that can fail comes first, since an encoder must not be dropped unfinished.
  for (const Command& command : commands) {
    const Size& threads = command.grid.threads;
    const auto most = static_cast<int>(pipeline_of(command)->maxTotalThreadsPerThreadgroup());
    OPKILN_REQUIRE(threads.x * threads.y * threads.z <= most,
                   "this GPU allows its shader only %d threads in a group", most);
  }
  MTL::CommandBuffer* work = queue()->commandBuffer();
  MTL::ComputeCommandEncoder* encoder = work != nullptr ? work->computeCommandEncoder() : nullptr;
  OPKILN_REQUIRE(encoder != nullptr, "Metal gives no command encoder");
  for (const Command& command : commands) {
    encoder->setComputePipelineState(pipeline_of(command));
    for (NS::UInteger index = 0; index < command.bindings.size(); ++index) {
      const Binding& binding = command.bindings[index];
      if (binding.buffer == nullptr) {
        encoder->setBytes(&binding.offset, sizeof(binding.offset), index);
      } else {
        encoder->setBuffer(static_cast<MTL::Buffer*>(binding.buffer), binding.offset, index);
      }
    }
    encoder->dispatchThreadgroups(size_from(command.grid.groups), size_from(command.grid.threads));
  }
  encoder->endEncoding();
  work->commit();
  work->waitUntilCompleted();
  OPKILN_REQUIRE(work->status() == MTL::CommandBufferStatusCompleted, "the GPU failed: %s",
                 reason(work->error()));
  return Status::success();
}

}  // namespace opkiln::metal::gpu
