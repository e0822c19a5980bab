#include "text/chat.h"

#include <algorithm>
#include <ctime>
#include <stdexcept>

namespace opkiln::text {
namespace {

enum Role : uint8_t { kSystem, kUser, kAssistant, kEdge };
constexpr std::array<const char*, kEdge> kRoleNames = {"system", "user", "assistant"};

constexpr char32_t kSystemSlot = 0xD800;
constexpr char32_t kDateSlot = 0xD801;  // One on each side of a format of strftime.

std::runtime_error refusal(const std::string& what) {
  return std::runtime_error("without Jinja, this model's chat template can't serve " + what);
}

std::string message_of(int32_t role) {
  return std::string("a message of role ") + kRoleNames[role];
}

int32_t role_of(const Message& message) {
  for (const Role role : {kSystem, kUser, kAssistant}) {
    if (message.role == kRoleNames[role]) return role;
  }
  throw refusal("the role '" + message.role.substr(0, 80) + "'");
}

std::u32string today(std::u32string_view format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string text(256, '\0');
  text.resize(std::strftime(text.data(), text.size(), to_utf8(format).c_str(), &local));
  return from_utf8(text).value_or(U"");
}

void append_filled(std::u32string_view lead, std::u32string_view system, std::u32string& text) {
  for (size_t at = 0; at < lead.size(); ++at) {
    if (lead[at] == kSystemSlot) {
      text += system;
    } else if (lead[at] == kDateSlot) {
      const size_t end = std::min(lead.find(kDateSlot, at + 1), lead.size());
      text += today(lead.substr(at + 1, end - at - 1));
      at = end;
    } else {
      text += lead[at];
    }
  }
}

}  // namespace

Chat::Chat(Tables tables) : thought_end_(tables.next_numbers().characters()) {
  for (const Numbers row : tables.next_rows()) {
    const auto trim = [&](size_t at) { return static_cast<Trim>(row[at]); };
    leads_[{row[0], row[1], row[2], row[3]}] = {trim(4), trim(5), trim(6), trim(7),
                                                row.from(8).characters()};
  }
  refusals_ = tables.next_rows();
}

std::u32string Chat::render(const std::vector<Message>& messages, const Markers& markers) const {
  const int32_t has_system = role_of(messages.front()) == kSystem ? 1 : 0;
  std::u32string text;
  std::u32string system;
  int32_t previous = kEdge;
  for (const Message& message : messages) {
    const int32_t role = role_of(message);
    const Lead& lead = lead_at({has_system, previous, role, &message == &messages.back() ? 1 : 0});
    append_filled(lead.text, system, text);
    const std::u32string content = prompt_from_utf8(message.content);
    (previous == kEdge && role == kSystem ? system : text) +=
        markers.hide(shown_part(content, role, lead), role == kAssistant);
    previous = role;
  }
  append_filled(lead_at({has_system, previous, kEdge, 0}).text, system, text);
  return text;
}

const Chat::Lead& Chat::lead_at(const Place& place) const {
  if (const auto found = leads_.find(place); found != leads_.end()) return found->second;
  const auto [has_system, previous, role, is_last] = place;
  if (role == kEdge || (is_last != 0 && role != kUser)) {
    throw refusal("a conversation that ends with " + message_of(role == kEdge ? previous : role));
  }
  if (previous == kEdge) throw refusal("a conversation that starts with " + message_of(role));
  throw refusal(message_of(role) + " after one of role " + kRoleNames[previous]);
}

std::u32string_view Chat::shown_part(std::u32string_view content, int32_t role,
                                     const Lead& lead) const {
  std::u32string_view part = trimmed(content, lead.start, lead.end);
  const bool may_think = role == kAssistant && !thought_end_.empty();
  if (const size_t at = may_think ? content.rfind(thought_end_) : content.npos;
      at != content.npos) {
    part = trimmed(content.substr(at + thought_end_.size()), lead.answer_start, lead.answer_end);
  }
  for (const Numbers row : refusals_) {
    if (row[0] != role) continue;
    const std::u32string text = row.from(1).characters();
    if (text.empty() && trimmed(part, Trim::kSpace, Trim::kNothing).empty()) {
      throw refusal(message_of(role) + " that is blank");
    }
    if (!text.empty() && content.find(text) != content.npos) {
      throw refusal(message_of(role) + " that holds '" + to_utf8(text) + "'");
    }
  }
  return part;
}

}  // namespace opkiln::text
