// The numbers of the fields in ExecuTorch's program.fbs, a format that only ever grows.
#pragma once

#include <cstdint>
#include <string>

#include "runtimes/executorch/flatbuffer.h"

namespace opkiln::executorch_runtime::schema {

namespace program {
enum Field : uint8_t {
  kPlans = 1,
  kConstantBuffers,
  kDelegateData,
  kSegments,
  kConstantSegment,
  kMutableSegments,
  kNamedData
};
}

namespace plan {
enum Field : uint8_t {
  kName,
  kValues = 2,
  kInputs,
  kOutputs,
  kChains,
  kOperators,
  kDelegates,
  kArenaSizes
};
}

namespace tensor {
enum Field : uint8_t {
  kScalarType,
  kStorageOffset,
  kSizes,
  kDimOrder,
  kDataIndex = 5,
  kAllocation,
  kDynamism = 8,
  kExtraInfo
};
}

namespace delegate {
enum Field : uint8_t { kId, kProcessed, kCompileSpecs };
}

// The members of the unions KernelTypes and InstructionArguments.
enum class ValueType : uint8_t {
  kNull = 1,
  kInt,
  kBool,
  kDouble,
  kTensor,
  kString,
  kIntList,
  kDoubleList,
  kBoolList,
  kTensorList,
  kOptionalTensorList
};
enum class InstructionType : uint8_t { kKernelCall = 1, kDelegateCall, kMove, kJumpFalse, kFree };

inline bool is_program(std::string_view bytes) {
  return bytes.size() >= 8 && bytes.substr(4, 2) == "ET";
}

// As in "opkiln::linear.out".
inline std::string operator_name(FlatBuffer& buffer, FlatBuffer::Table op) {
  const std::string overload = buffer.name(op, 1);
  return buffer.name(op, 0) + (overload.empty() ? "" : "." + overload);
}

}  // namespace opkiln::executorch_runtime::schema
