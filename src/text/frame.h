// Fixed tokens around one text, from python/opkiln/_text/frame.py: a raw prompt's BOS, or the chat
// template of text format 1.
#pragma once

#include <string>
#include <string_view>

#include "text/steps.h"
#include "text/tables.h"
#include "text/unicode.h"

namespace opkiln::text {

class Frame {
 public:
  explicit Frame(Tables tables);

  Numbers ids_before() const { return ids_before_; }
  Piece text_around(std::u32string_view prompt) const;
  Numbers ids_after() const { return ids_after_; }

 private:
  // In the order of their tables.
  Numbers ids_before_;
  Numbers ids_after_;
  std::u32string text_before_;
  std::u32string text_after_;
  Start start_;
  Trim trim_start_;
  Trim trim_end_;
};

}  // namespace opkiln::text
