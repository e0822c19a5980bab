// Runs linear on one weight after another, so that small layers are timed with no Python between
// the products. Like ggml, it takes its threads from OpenMP.
#include <omp.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/call.h"
#include "core/checks.h"
#include "core/cpu_features.h"

namespace opkiln {
namespace {

// bench/native_loop.py has its twin.
struct Products {
  int64_t tokens;
  int64_t rows;
  int64_t columns;
  int64_t bits;
  int64_t group_size;
  int64_t count;
  const char* activations;
  float* x;
  float* y;
  int32_t* codes;   // Of every weight, one after another.
  Float16* scales;  // Likewise.
  char* scratch;
  int64_t scratch_bytes;
};

class LoopHost final : public core::Host {
 public:
  explicit LoopHost(const Products& products) : products_(products) {}

  int threads() const override { return omp_get_max_threads(); }
  Status allocate_output(int /*index*/, TensorView& view) override {
    view.data = products_.y;
    return Status::success();
  }
  Status shrink_output(int /*index*/, const TensorView& /*view*/) override {
    return Status::error("linear has no at_most() output");
  }

 private:
  void* borrow(int64_t bytes) override {
    char* start = products_.scratch + used_;
    used_ += round_up(bytes, kScratchAlignment);
    return used_ <= products_.scratch_bytes ? start : nullptr;
  }

  void run_workers(int workers, void* data, Work work) override {
    // The whole team, as in PyTorch: OpenMP would end the threads that a smaller one leaves out.
#pragma omp parallel
    if (omp_get_thread_num() < workers) work(data, omp_get_thread_num());
  }

  const Products& products_;
  int64_t used_ = 0;
};

TensorView view_of(void* data, DType dtype, std::initializer_list<int64_t> shape) {
  TensorView view{};
  view.data = data;
  view.dtype = dtype;
  view.rank = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), view.sizes);
  core::set_contiguous_strides(view);
  return view;
}

Status run(const detail::OpTable& table, const Products& it) {
  // Only once, since compiling the declarations takes as long as many small products.
  static std::vector<core::Operator> ops;
  if (ops.empty()) OPKILN_TRY(core::compile_library(table, ops));
  const auto op = std::find_if(ops.begin(), ops.end(), [](const core::Operator& candidate) {
    return candidate.full_name == "opkiln::linear";
  });
  OPKILN_REQUIRE(op != ops.end(), "the library has no opkiln::linear");
  const auto arg = [&](const char* name) -> auto& { return op->args[op->find(name).value_or(0)]; };

  core::Frame frame(*op);
  OPKILN_TRY(frame.set_choice(arg("activations"), it.activations));
  frame.emplace<int64_t>(arg("out_features")) = it.rows;
  frame.emplace<int64_t>(arg("in_features")) = it.columns;
  frame.emplace<int64_t>(arg("bits")) = it.bits;
  frame.emplace<int64_t>(arg("group_size")) = it.group_size;
  frame.emplace<int64_t>(arg("layout")) = 1;
  frame.emplace<TensorView>(arg("x")) = view_of(it.x, DType::kFloat32, {it.tokens, it.columns});
  const int64_t tiles = ceil_div(it.rows, 16);
  TensorView& codes = frame.emplace<TensorView>(arg("codes")) =
      view_of(it.codes, DType::kInt32, {tiles, ceil_div(it.columns, 32), it.bits, 16});
  TensorView& scales = frame.emplace<TensorView>(arg("scales")) =
      view_of(it.scales, DType::kFloat16, {tiles, ceil_div(it.columns, it.group_size), 16});

  const Isa isa = core::best_of(core::detect_isas());
  for (int64_t index = 0; index < it.count; ++index) {
    codes.data = it.codes + index * codes.numel();
    scales.data = it.scales + index * scales.numel();
    LoopHost host(it);
    OPKILN_TRY(core::call(*op, frame, host, isa));
  }
  return Status::success();
}

}  // namespace

// Returns null, or why it failed.
extern "C" OPKILN_EXPORT const char* opkiln_run_products(const detail::OpTable* table,
                                                         const Products* products) {
  static std::string error;
  const Status status = run(*table, *products);
  error = status.message();
  return status.ok() ? nullptr : error.c_str();
}

}  // namespace opkiln
