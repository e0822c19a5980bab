#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

struct CumprodArgs {
  TensorView x;
  int64_t dim = 0;
  TensorView y;
};

template <class T>
void multiply_lines(const CumprodArgs& args, const Lines& lines, int64_t begin, int64_t end) {
  // One step wider than T, as in ATen. Integers wrap around.
  using Real = std::conditional_t<std::is_floating_point_v<T>, double, float>;
  using Product = std::conditional_t<std::is_integral_v<T>, uint64_t, Real>;
  for (int64_t line = begin; line < end; ++line) {
    Product product = 1;
    int64_t at = lines.start(line);
    for (int64_t left = lines.length; left > 0; --left, at += lines.step) {
      product *= static_cast<Product>(args.x.as<T>()[at]);
      args.y.as<T>()[at] = T(product);
    }
  }
}

Status cumprod(const CumprodArgs& args, Context& context) {
  const Lines lines(args.x, args.dim);
  const auto run =
      visit_number(args.x.dtype, [](auto zero) { return &multiply_lines<decltype(zero)>; });
  context.parallel_ranges(lines.count, kAtenGrain / (lines.length + 1),
                          [&](int64_t begin, int64_t end) { run(args, lines, begin, end); });
  return Status::success();
}

}  // namespace

OPKILN_OP(_cumprod, CumprodArgs) {
  op.doc("The running product along one dimension.");
  op.input(&CumprodArgs::x, "x", "[...]", kNumbers, "The factors.");
  op.scalar(&CumprodArgs::dim, "dim", "The dimension to multiply along.");
  op.output(&CumprodArgs::y, "y", "[...]", dtype_of("x"), "The products.");
  op.stands_for("aten::cumprod(x, dim, _)");
  op.check(check_dim<CumprodArgs>);
  op.kernel(Device::kCpu, cumprod);
}

}  // namespace opkiln::ops
