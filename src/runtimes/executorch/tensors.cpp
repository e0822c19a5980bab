#include "runtimes/executorch/tensors.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <cinttypes>

#include "runtimes/executorch/dtypes.h"

namespace opkiln::executorch_runtime {

namespace et = ::executorch::runtime;
using ::executorch::aten::Tensor;

Status describe(const Tensor& tensor, const char* name, TensorView& view) {
  view.data = tensor.mutable_data_ptr();
  view.dtype = from_scalar_type(tensor.scalar_type());
  std::copy_n(tensor.sizes().data(), view.rank, view.sizes);
  std::copy_n(tensor.strides().data(), view.rank, view.strides);
  OPKILN_REQUIRE(view.data != nullptr || view.numel() == 0, "%s has no memory", name);
  return Status::success();
}

Status resize(const Tensor& tensor, const char* name, const TensorView& view) {
  ::executorch::aten::SizesType sizes[kMaxRank];
  std::copy_n(view.sizes, view.rank, sizes);
  const bool resized =
      std::equal(sizes, sizes + view.rank, view.sizes) &&
      et::resize_tensor(tensor, {sizes, static_cast<size_t>(view.rank)}) == et::Error::Ok;
  OPKILN_REQUIRE(resized, "%s needs %" PRId64 " elements, which the program was not exported for",
                 name, view.numel());
  return Status::success();
}

Status prepare_output(const Tensor& tensor, const char* name, TensorView& view) {
  const DType planned = from_scalar_type(tensor.scalar_type());
  OPKILN_REQUIRE(planned == view.dtype && tensor.dim() == view.rank,
                 "%s is %s with %d dimensions, but the program planned %s with %d", name,
                 name_of(view.dtype), view.rank, name_of(planned), static_cast<int>(tensor.dim()));
  OPKILN_TRY(resize(tensor, name, view));
  TensorView laid_out = view;
  std::copy_n(tensor.strides().data(), view.rank, laid_out.strides);
  OPKILN_REQUIRE(laid_out.is_contiguous(), "the program must plan %s as contiguous", name);
  view.data = tensor.mutable_data_ptr();
  OPKILN_REQUIRE(view.data != nullptr || view.numel() == 0, "%s has no memory", name);
  return Status::success();
}

}  // namespace opkiln::executorch_runtime
