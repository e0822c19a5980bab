#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace opkiln::text {

// Passes a text through up to its first stop string, holding back what may be the start of one.
class StopStrings {
 public:
  explicit StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  bool found() const { return found_; }

  // Returns what can be shown now.
  std::string push(std::string_view piece) {
    if (found_) return "";
    held_ += piece;
    size_t end = std::string::npos;
    for (const std::string& stop : stops_) end = std::min(end, held_.find(stop));
    found_ = end != std::string::npos;
    if (!found_) end = start_of_possible_stop();
    std::string shown = held_.substr(0, end);
    held_.erase(0, found_ ? std::string::npos : end);
    return shown;
  }

  std::string finish() { return std::exchange(held_, {}); }

 private:
  size_t start_of_possible_stop() const {
    for (size_t start = 0; start < held_.size(); ++start) {
      const std::string_view rest = std::string_view(held_).substr(start);
      for (const std::string_view stop : stops_) {
        if (stop.substr(0, rest.size()) == rest) return start;
      }
    }
    return held_.size();
  }

  std::vector<std::string> stops_;
  std::string held_;
  bool found_ = false;
};

}  // namespace opkiln::text
