#include "ops/checksum/checksum.h"

#include <numeric>

namespace opkiln::ops {
namespace {

Status checksum_reference(const ChecksumArgs& args, Context& context) {
  const int64_t length = args.words.size(1) * args.words.size(2);
  context.parallel_for(args.words.size(0), [&](int64_t row, int /*worker*/) {
    const uint32_t* words = args.words.as<uint32_t>() + row * length;
    args.sums.as<uint32_t>()[row] = std::accumulate(words, words + length, 0U);
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_checksum, ChecksumArgs) {
  op.doc("Reads memory in order.");
  op.input(&ChecksumArgs::words, "words", "[N, L, 64]", DType::kInt32, "The memory.");
  op.output(&ChecksumArgs::sums, "sums", "[N]", DType::kInt32, "Each row's sum, modulo 2^32.");
  op.kernel(Device::kCpu, checksum_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(checksum));
}

OPKILN_OP(_checksum_in_turns, ChecksumArgs) {
  op.doc(
      "Reads memory as fast as it can be read, which is the floor that benchmarks compare with.");
  op.input(&ChecksumArgs::words, "words", "[N, L, 64]", DType::kInt32, "The memory.");
  op.scalar(&ChecksumArgs::streams, "streams", "How many distant parts of a row take turns.")
      .range(1, 64);
  op.scalar(&ChecksumArgs::turn_lines, "turn_lines", "How many 64-byte lines a turn reads.")
      .range(1, 64);
  op.scalar(&ChecksumArgs::bytes_ahead, "bytes_ahead", "How early a line is asked for, if at all.")
      .range(0, 1 << 20);
  op.output(&ChecksumArgs::sums, "sums", "[N]", DType::kInt32, "Each row's sum, modulo 2^32.");
  op.kernel(Device::kCpu, checksum_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(checksum));
}

}  // namespace opkiln::ops
