#include "bench/read_memory.h"

#include <algorithm>

#include "kernels/cpu/float_rows.h"

namespace opkiln::bench::OPKILN_SIMD {

Status read_memory(const ReadArgs& args, Context& context) {
  constexpr int kLineWords = 16;
  const int64_t length = args.words.size(1) * args.words.size(2);
  const int64_t burst = args.burst_lines * kLineWords;
  const int64_t spacing = round_up(ceil_div(length, args.streams), burst);
  const int64_t ahead = args.bytes_ahead;
  context.parallel_for(args.words.size(0), [&](int64_t row, int /*worker*/) {
    const uint32_t* words = args.words.as<uint32_t>() + row * length;
    simd::U32 sums = {};
    for (int64_t done = 0; done < spacing; done += burst) {
      for (int64_t first = done; first < length; first += spacing) {
        const uint32_t* end = words + std::min(first + burst, length);
        for (const uint32_t* line = words + first; line != end; line += kLineWords) {
          if (ahead != 0) cpu::OPKILN_SIMD::prefetch(line, ahead, 1);
          OPKILN_UNROLL
          for (int word = 0; word < kLineWords; word += simd::kLanes) {
            sums += simd::load(line + word);
          }
        }
      }
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < simd::kLanes; ++lane) sum += sums[lane];
    args.sums.as<uint32_t>()[row] = sum;
  });
  return Status::success();
}

}  // namespace opkiln::bench::OPKILN_SIMD
