#include "kernels/cuda/hopper.cuh"

namespace opkiln::cuda {
namespace {

// Found through the runtime, so that the library loads on a machine with no driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, kCudaVersion, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(function);
}

}  // namespace

Status make_tensor_map(const BoxedArray& array, CUtensorMap& map) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  OPKILN_REQUIRE(encode != nullptr, "the CUDA driver has no cuTensorMapEncodeTiled");
  const cuuint64_t strides[] = {4 * array.words[0], 4 * array.words[0] * array.words[1]};
  const cuuint32_t dense[] = {1, 1, 1};
  const auto run = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, const_cast<void*>(array.data),
                  array.words, strides, array.box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  array.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = run();
  // A new thread has no context until the runtime has had a reason to bind one.
  int device = 0;
  if (result == CUDA_ERROR_INVALID_CONTEXT && cudaGetDevice(&device) == cudaSuccess &&
      cudaSetDevice(device) == cudaSuccess) {
    result = run();
  }
  OPKILN_REQUIRE(result == CUDA_SUCCESS, "can't describe a tensor to the GPU: driver error %d",
                 static_cast<int>(result));
  return Status::success();
}

}  // namespace opkiln::cuda
