#include "ops/checksum/checksum.h"

#include "backends/cpu/float_rows.h"

namespace opkiln::ops::OPKILN_SIMD {

Status checksum(const ChecksumArgs& args, Context& context) {
  constexpr int kWords = 64;
  // Several distant runs at once keep the most reads in flight.
  constexpr int kStreams = 4;
  constexpr int kLookAhead = 2048;
  const int64_t length = args.words.size(1) * kWords;
  const int64_t spacing = ceil_div(args.words.size(1), kStreams) * kWords;
  context.parallel_for(args.words.size(0), [&](int64_t row, int /*worker*/) {
    const uint32_t* words = args.words.as<uint32_t>() + row * length;
    simd::U32 sums = {};
    for (int64_t done = 0; done < spacing; done += kWords) {
      for (int64_t first = done; first < length; first += spacing) {
        // That speeds a Xeon's read by a tenth, and slows a Zen 3's by as much or more.
        if (simd::kLanes == 16) cpu::OPKILN_SIMD::prefetch(words + first, kLookAhead, kWords * 4);
        OPKILN_UNROLL
        for (int word = 0; word < kWords; word += simd::kLanes) {
          sums += simd::load(words + first + word);
        }
      }
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < simd::kLanes; ++lane) sum += sums[lane];
    args.sums.as<uint32_t>()[row] = sum;
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
