// What a graph needs between its larger ops, since it holds none of a framework's own.
#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

struct TakeRowsArgs {
  TensorView x;
  TensorView indices;
  TensorView rows;
};

struct TakeColumnsArgs {
  TensorView x;
  int64_t first = 0;
  int64_t count = 0;
  TensorView y;
};

struct TakeRunsArgs {
  TensorView tokens;
  TensorView position;
  TensorView rows;
  TensorView kept;
  TensorView runs;
};

struct ConcatenateArgs {
  TensorView left;
  TensorView right;
  TensorView y;
};

struct AddArgs {
  TensorView left;
  TensorView right;
  TensorView y;
};

struct ScaleArgs {
  TensorView x;
  double factor = 1;
  DType dtype = DType::kFloat32;
  TensorView y;
};

}  // namespace opkiln::ops
