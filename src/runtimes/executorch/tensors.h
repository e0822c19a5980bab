// Between ExecuTorch's tensors and views of them. `name` is for messages.
#pragma once

#include <executorch/runtime/core/exec_aten/exec_aten.h>

#include "opkiln/status.h"
#include "opkiln/tensor_view.h"

namespace opkiln::executorch_runtime {

// `view` has the tensor's rank.
Status describe(const ::executorch::aten::Tensor& tensor, const char* name, TensorView& view);

// Gives a planned tensor the sizes of `view`.
Status resize(const ::executorch::aten::Tensor& tensor, const char* name, const TensorView& view);

// The same for a tensor that must also be contiguous and of its dtype. Sets `view.data`.
Status prepare_output(const ::executorch::aten::Tensor& tensor, const char* name, TensorView& view);

}  // namespace opkiln::executorch_runtime
