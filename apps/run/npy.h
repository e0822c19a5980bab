// NumPy's .npy files. NumPy has no bfloat16, so that travels as raw pairs of bytes ('V2'), which
// is how ml_dtypes saves it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "opkiln/dtype.h"

namespace opkiln::run {

// Row-major, in this machine's byte order.
struct Array {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};

// These throw std::runtime_error, naming the file.
Array read_npy(const std::string& path);

void write_npy(const std::string& path, DType dtype, const std::vector<int64_t>& shape,
               const void* data);

}  // namespace opkiln::run
