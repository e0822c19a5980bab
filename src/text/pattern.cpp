#include "text/pattern.h"

#include <algorithm>

namespace opkiln::text {
namespace {

enum Op : uint8_t { kMatch, kRun, kPossessiveRun, kTry, kJump, kLookAhead };

constexpr size_t kInstructionSize = 4;
// Jumps only go forward and runs are loops, so this also bounds the depth of the recursion.
constexpr size_t kMaxInstructions = 4096;

}  // namespace

Pattern::Pattern(Numbers code, const std::vector<Numbers>& classes)
    : code_(code), classes_(classes) {
  if (code.size() > kMaxInstructions * kInstructionSize)
    throw DamagedTables("a pattern is too long");
}

std::optional<size_t> Pattern::run(size_t place, std::u32string_view text, size_t at) const {
  const Numbers instruction = code_.slice(place * kInstructionSize, kInstructionSize);
  const size_t next = place + 1;
  const size_t operand = static_cast<uint32_t>(instruction[1]);
  switch (instruction[0]) {
    case kMatch:
      return at;
    case kRun:
    case kPossessiveRun: {
      const int64_t most = std::min<int64_t>(instruction[3], text.size() - at);
      int64_t count = 0;
      while (count < most && is_in_class(operand, text[at + count])) ++count;
      const int64_t least = std::max<int64_t>(instruction[2], instruction[0] == kRun ? 0 : count);
      for (; count >= least; --count) {
        if (const auto end = run(next, text, at + count)) return end;
      }
      return std::nullopt;
    }
    case kTry:
      if (const auto end = run(next, text, at)) return end;
      [[fallthrough]];
    case kJump:
      return run(next + operand, text, at);
    case kLookAhead:
      if (run(next, text, at).has_value() != (instruction[2] != 0)) return std::nullopt;
      return run(next + operand, text, at);
    default:
      throw DamagedTables("a pattern has an unknown instruction");
  }
}

// A class lists the code points at which it starts, stops, starts again...
bool Pattern::is_in_class(size_t index, char32_t character) const {
  if (index >= classes_.size()) throw DamagedTables("a pattern names a missing class");
  const Numbers edges = classes_[index];
  const auto code = static_cast<int32_t>(character);
  return (std::upper_bound(edges.begin(), edges.end(), code) - edges.begin()) % 2 == 1;
}

}  // namespace opkiln::text
