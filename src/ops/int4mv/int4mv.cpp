#include "ops/int4mv/int4mv.h"

#include <cinttypes>

#include "opkiln/packed_weight.h"

namespace opkiln::ops {
namespace {

Status check_int4mv(const Int4mvArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.a.size(-1) % 2 == 0, "A must have an even number of columns, got %" PRId64,
                 args.a.size(-1));
  OPKILN_REQUIRE(args.a.size(-1) <= quant::kMaxFeatures && args.b.size(0) <= quant::kMaxFeatures,
                 "B can have at most %" PRId64 " rows and columns", quant::kMaxFeatures);
  return quant::check_group_size(args.group_size);
}

Status int4mv_reference(const Int4mvArgs& args, Context& context) {
  const int64_t rows = args.b.size(0);
  const int64_t depth = args.a.size(-1);
  const TensorView& groups = args.scales_and_zeros;
  context.parallel_for(args.c.numel(), [&](int64_t index, int /*worker*/) {
    const int64_t m = index / rows;
    const int64_t n = index % rows;
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const int code = (args.b.as<uint8_t>()[(n * depth + k) / 2] >> (4 * (k % 2))) & 15;
      const int64_t at = (k / args.group_size * rows + n) * 2;
      const quant::Group group{load_float(groups.data, groups.dtype, at),
                               load_float(groups.data, groups.dtype, at + 1), 8};
      sum += static_cast<double>(group.value(code)) *
             load_float(args.a.data, args.a.dtype, m * depth + k);
    }
    store_float(args.c.data, args.c.dtype, index, static_cast<float>(sum));
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(int4mv, Int4mvArgs) {
  op.doc("Multiplies by plain 4-bit rows, with no packing step: w = scale * (code - 8) + zero.");
  op.input(&Int4mvArgs::a, "A", "[..., K]", kFloats, "The activations, which are not rounded.")
      .autocast()
      .batchable();
  op.input(&Int4mvArgs::b, "B", "[N, K / 2]", DType::kUInt8,
           "Two codes in each byte, the even column in the low nibble.");
  op.scalar(&Int4mvArgs::group_size, "group_size",
            "Columns that share a scale: 16 or a multiple of 32.")
      .range(16, quant::kMaxFeatures);
  op.input(&Int4mvArgs::scales_and_zeros, "scales_and_zeros", "[ceil_div(K, group_size), N, 2]",
           kFloats, "Each group's scale, then its zero.");
  op.output(&Int4mvArgs::c, "C", "[..., N]", dtype_of("A"), "The products.");
  op.check(check_int4mv);
  op.kernel(Device::kCpu, int4mv_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(int4mv));
}

}  // namespace opkiln::ops
