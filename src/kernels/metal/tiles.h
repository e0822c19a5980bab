// How work is cut up, which shaders and the host code that launches them must agree on.
#pragma once

namespace opkiln {
namespace tiles {

// An enum, because a variable would need an address space in a shader.
enum : int {
  kLanes = 32,  // Of a SIMD group, on every Apple GPU.
  kSpan = 16,   // Weights of one row that are decoded together, which is the smallest group.

  // A threadgroup of a matrix-vector product.
  kVectorSimdgroups = 4,
  kVectorRows = 16,

  // A threadgroup of a matrix product, and how far it steps through the inputs.
  kMatrixThreads = 128,
  kMatrixTokens = 32,
  kMatrixOutputs = 64,
  kMatrixInputs = 32,

  // A threadgroup of attention has kMatrixThreads. Its tiles of scores are square.
  kAttentionSide = 32,
  kAttentionFeatures = 128,

  // A threadgroup that reduces one row.
  kRowThreads = 256,
};

}  // namespace tiles
}  // namespace opkiln
