// The yardstick of `opkiln bench`, in an op library of its own.
#include "bench/read_memory.h"

#include <numeric>

namespace opkiln::bench {
namespace {

Status read_in_order(const ReadArgs& args, Context& context) {
  const int64_t length = args.words.size(1) * args.words.size(2);
  context.parallel_for(args.words.size(0), [&](int64_t row, int /*worker*/) {
    const uint32_t* words = args.words.as<uint32_t>() + row * length;
    args.sums.as<uint32_t>()[row] = std::accumulate(words, words + length, 0U);
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(read_memory, ReadArgs) {
  op.doc(
      "Reads memory as fast as it can be read, which is the floor that benchmarks compare with.");
  op.input(&ReadArgs::words, "words", "[N, L, 64]", DType::kInt32, "The memory.");
  op.scalar(&ReadArgs::streams, "streams", "How many distant parts of a row are interleaved.")
      .range(1, 64);
  op.scalar(&ReadArgs::burst_lines, "burst_lines", "How many 64-byte lines of one come together.")
      .range(1, 64);
  op.scalar(&ReadArgs::bytes_ahead, "bytes_ahead", "How early a line is prefetched, if at all.")
      .range(0, 1 << 20);
  op.output(&ReadArgs::sums, "sums", "[N]", DType::kInt32, "Each row's sum, modulo 2^32.");
  op.kernel(Device::kCpu, read_in_order);
  op.kernel(OPKILN_SIMD_VERSIONS(read_memory));
}

}  // namespace opkiln::bench
