// A chat template, as the pieces that python/opkiln/_text/compile/pieces.py makes of it.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/markers.h"
#include "text/tables.h"
#include "text/unicode.h"

namespace opkiln::text {

struct Message {
  std::string role;
  std::string content;
};

class Chat {
 public:
  explicit Chat(Tables tables);

  // The text for Markers::extract, up to where the answer starts. Throws if the pieces can't be
  // trusted to give what the template would.
  std::u32string render(const std::vector<Message>& messages, const Markers& markers) const;

 private:
  // Whether the conversation starts with a system message, the role before, the role itself, and
  // whether the message is the last.
  using Place = std::array<int32_t, 4>;

  // What comes before a message, and how its content is trimmed.
  struct Lead {
    Trim start;
    Trim end;
    Trim answer_start;  // For what follows an assistant's thought.
    Trim answer_end;
    std::u32string text;
  };

  const Lead& lead_at(const Place& place) const;
  std::u32string_view shown_part(std::u32string_view content, int32_t role, const Lead& lead) const;

  std::u32string thought_end_;
  std::map<Place, Lead> leads_;
  std::vector<Numbers> refusals_;  // A role, and a text that the template reacts to.
};

}  // namespace opkiln::text
