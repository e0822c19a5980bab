// Ops that should double x, each with one fault that a check must find.
#include "faulty.h"

namespace {

using namespace opkiln;

template <int Percent>
Status multiply(const DoubleArgs& args, Context& /*context*/) {
  for (int64_t index = 0; index < args.x.numel(); ++index) {
    const float x = load_float(args.x.data, args.x.dtype, index);
    store_float(args.y.data, args.y.dtype, index, x * Percent / 100);
  }
  return Status::success();
}

Status confuses_halves(const DoubleArgs& args, Context& context) {
  DoubleArgs confused = args;
  if (args.x.dtype == DType::kBFloat16) confused.x.dtype = DType::kFloat16;
  return multiply<200>(confused, context);
}

Status clears_its_input(const DoubleArgs& args, Context& context) {
  OPKILN_TRY(multiply<200>(args, context));
  if (args.x.numel() > 0) *args.x.as<float>() = 0;
  return Status::success();
}

Status depends_on_threads(const DoubleArgs& args, Context& context) {
  OPKILN_TRY(multiply<200>(args, context));
  if (args.y.numel() > 0) *args.y.as<float>() *= 1 + 0x1p-20F * context.threads();
  return Status::success();
}

Status sums_nothing_to_one(const DoubleArgs& args, Context& /*context*/) {
  float& sum = *args.y.as<float>() = args.x.numel() == 0 ? 1 : 0;
  for (int64_t index = 0; index < args.x.numel(); ++index) sum += args.x.as<float>()[index];
  return Status::success();
}

// Right only while the tensor has its example's two dimensions.
Status mixes_samples(const DoubleArgs& args, Context& context) {
  return args.x.rank <= 2 ? multiply<200>(args, context) : multiply<100>(args, context);
}

ArgOptions declare(Op<DoubleArgs>& op, Op<DoubleArgs>::Kernel* kernel,
                   DTypes dtypes = DType::kFloat32, const char* result_shape = "[...]") {
  op.doc("Twice x, or so it *claims* | <b>.");
  op.kernel(Device::kCpu, kernel);
  const ArgOptions x = op.input(&DoubleArgs::x, "x", "[...]", dtypes, "The values.");
  op.output(&DoubleArgs::y, "y", result_shape, dtype_of("x"), "The results.");
  return x;
}

}  // namespace

OPKILN_OP(wrong_factor, DoubleArgs) { declare(op, multiply<201>); }
OPKILN_OP(confuses_halves, DoubleArgs) { declare(op, confuses_halves, kFloats); }
OPKILN_OP(ignores_strides, DoubleArgs) { declare(op, multiply<200>).any_strides(); }
OPKILN_OP(mixes_samples, DoubleArgs) { declare(op, mixes_samples).batchable(); }
OPKILN_OP(clears_its_input, DoubleArgs) { declare(op, clears_its_input); }
OPKILN_OP(depends_on_threads, DoubleArgs) { declare(op, depends_on_threads); }
OPKILN_OP(sums_nothing_to_one, DoubleArgs) {
  declare(op, sums_nothing_to_one, DType::kFloat32, "[]");
}

OPKILN_OP(drops_the_tail, DoubleArgs) {
  declare(op, multiply<200>);
  op.kernel(OPKILN_SIMD_VERSIONS(drops_the_tail));
}

OPKILN_OP(wrong_gradient, DoubleArgs) {
  declare(op, multiply<200>);
  op.backward("_wrong_backward");
}

OPKILN_OP(_wrong_backward, DoubleArgs) {
  op.doc("A tenth too large.");
  op.input(&DoubleArgs::x, "grad_y", "[...]", DType::kFloat32, "That of y.");
  op.output(&DoubleArgs::y, "grad_x", "[...]", DType::kFloat32, "That of x.");
  op.kernel(Device::kCpu, multiply<220>);
}
