#include "ops/output_gate/output_gate.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>

namespace opkiln::ops {
namespace {

Status check_split_gates(const SplitGatesArgs& args, Context& /*context*/) {
  const int64_t least = 2 * args.heads * args.head_size;
  OPKILN_REQUIRE(args.projected.size(1) >= least,
                 "projected must have at least %" PRId64 " columns, got %" PRId64, least,
                 args.projected.size(1));
  return Status::success();
}

Status split_gates(const SplitGatesArgs& args, Context& context) {
  const int64_t element = size_of(args.projected.dtype);
  const int64_t head = args.head_size * element;
  const int64_t width = args.projected.size(1) * element;
  context.parallel_ranges(args.qkv.size(0), (1 << 18) / width, [&](int64_t begin, int64_t end) {
    const char* source = args.projected.as<char>() + begin * width;
    char* qkv = args.qkv.as<char>() + begin * args.qkv.size(1) * element;
    char* gates = args.gates.as<char>() + begin * args.heads * head;
    for (int64_t row = begin; row < end; ++row, source += width) {
      for (int64_t index = 0; index < args.heads; ++index) {
        qkv = std::copy_n(source + 2 * index * head, head, qkv);
        gates = std::copy_n(source + (2 * index + 1) * head, head, gates);
      }
      qkv = std::copy(source + 2 * args.heads * head, source + width, qkv);
    }
  });
  return Status::success();
}

Status sigmoid_gate_reference(const SigmoidGateArgs& args, Context& context) {
  const DType dtype = args.y.dtype;
  context.parallel_ranges(args.y.numel(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const double gate = load_float(args.gates.data, dtype, at);
      store_float(args.y.data, dtype, at,
                  static_cast<float>(load_float(args.x.data, dtype, at) / (1 + std::exp(-gate))));
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_split_gates, SplitGatesArgs) {
  using Args = SplitGatesArgs;
  op.doc("Takes the gates out of the projection of gated attention.");
  op.input(&Args::projected, "projected", "[T, W]", kFloats,
           "Each head's query and its gate, then the keys and values.");
  op.scalar(&Args::heads, "heads", "How many queries a token has.").range(1, 1024);
  op.scalar(&Args::head_size, "head_size", "The length of each.").range(1, 1024);
  op.output(&Args::qkv, "qkv", "[T, W - heads * head_size]", dtype_of("projected"), "The rest.");
  op.output(&Args::gates, "gates", "[T, heads * head_size]", dtype_of("projected"), "The gates.");
  op.check(check_split_gates);
  op.kernel(Device::kCpu, split_gates);
}

OPKILN_OP(_sigmoid_gate, SigmoidGateArgs) {
  using Args = SigmoidGateArgs;
  op.doc("x * sigmoid(gates).");
  op.input(&Args::x, "x", "[...]", kFloats, "The values.");
  op.input(&Args::gates, "gates", "[...]", dtype_of("x"), "One for each.");
  op.output(&Args::y, "y", "[...]", dtype_of("x"), "The products.");
  op.kernel(Device::kCpu, sigmoid_gate_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(sigmoid_gate));
}

}  // namespace opkiln::ops
