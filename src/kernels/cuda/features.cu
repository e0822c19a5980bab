#include <cstdlib>
#include <mutex>
#include <optional>
#include <string_view>

#include "kernels/cuda/features.cuh"

namespace opkiln::cuda {
namespace {

// The driver picks one of the build's targets. This kernel's bound tells the host which.
constexpr int kHopperMark = 64;
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr int kTargetMark = kHopperMark;
#else
constexpr int kTargetMark = 32;
#endif
__global__ void __launch_bounds__(kTargetMark) target_probe() {}

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Status count_clusters(Features& features) {
  OPKILN_TRY(allow_shared_bytes(target_probe, features.gpu.shared_bytes));
  cudaLaunchAttribute cluster;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cudaLaunchConfig_t config = {};
  config.blockDim = kWarpSize;
  config.attrs = &cluster;
  config.numAttrs = 1;
  for (int blocks = 1; blocks <= 2; ++blocks) {
    int* counts = features.resident_clusters[blocks - 1];
    counts[0] = blocks * features.gpu.multiprocessors;
    config.dynamicSmemBytes = shared_bytes_each(features.gpu, blocks);
    for (unsigned size = 2; size <= kMostClusterBlocks; ++size) {
      cluster.val.clusterDim = {size, 1, 1};
      config.gridDim = size;
      // A slice of a GPU may have no room for this size, which is then never used.
      const cudaError_t error =
          cudaOccupancyMaxActiveClusters(&counts[size - 1], target_probe, &config);
      if (!check(error, "").ok()) counts[size - 1] = 0;
    }
  }
  return Status::success();
}

Status detect(Features& features) {
  OPKILN_TRY(current_gpu(features.gpu));
  const int capability = features.gpu.capability;
  OPKILN_REQUIRE(capability >= 80, "the GPU must be sm_80 or later, got sm_%d", capability);
  cudaFuncAttributes probe;
  const cudaError_t error = cudaFuncGetAttributes(&probe, target_probe);
  OPKILN_REQUIRE(check(error, "").ok(),
                 "can't load the kernels for sm_%d (%s); CMAKE_CUDA_ARCHITECTURES must cover it",
                 capability, cudaGetErrorString(error));
  const bool has_hopper = probe.maxThreadsPerBlock == kHopperMark;

  const std::string_view isa = setting("OPKILN_CUDA_ISA");
  const std::string_view pdl = setting("OPKILN_CUDA_PDL");
  OPKILN_REQUIRE(isa.empty() || isa == "sm80" || isa == "sm90a",
                 "OPKILN_CUDA_ISA must be sm80 or sm90a, got \"%.32s\"", isa.data());
  OPKILN_REQUIRE(isa != "sm90a" || has_hopper,
                 "OPKILN_CUDA_ISA is sm90a, which this GPU or this build lacks");
  OPKILN_REQUIRE(pdl.empty() || pdl == "0" || pdl == "1",
                 "OPKILN_CUDA_PDL must be 0 or 1, got \"%.32s\"", pdl.data());
  features.hopper = has_hopper && isa != "sm80";
  features.early_start = probe.ptxVersion >= 90 && isa != "sm80" && pdl != "0";
  return features.hopper ? count_clusters(features) : Status::success();
}

}  // namespace

Status current_features(Features& features) {
  constexpr int kMostDevices = 128;  // PyTorch's own limit.
  static std::optional<Features> known[kMostDevices];
  static std::mutex mutex;
  int device = 0;
  OPKILN_TRY(check(cudaGetDevice(&device), "find the current GPU"));
  if (device >= kMostDevices) return detect(features);
  const std::lock_guard lock(mutex);
  if (!known[device]) {
    OPKILN_TRY(detect(features));
    known[device] = features;
  }
  features = *known[device];
  return Status::success();
}

}  // namespace opkiln::cuda
