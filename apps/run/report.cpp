#include "report.h"

#include <sys/resource.h>

#include <fstream>
#include <iomanip>
#include <sstream>

namespace opkiln::run {
namespace {

// On Linux, getrusage would count the process that started this one.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kilobytes) return kilobytes * 1024;
  }
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
#if defined(__APPLE__)
  return usage.ru_maxrss;
#else
  return usage.ru_maxrss * 1024;
#endif
}

std::string json(const std::string& text) {
  std::ostringstream out;
  out << '"' << std::hex << std::setfill('0');
  for (const char byte : text) {
    if (static_cast<uint8_t>(byte) < ' ' || byte == '"' || byte == '\\') {
      out << "\\u" << std::setw(4) << int{byte};
    } else {
      out << byte;
    }
  }
  return out.str() + '"';
}

std::string json(int64_t number) { return std::to_string(number); }

std::string json(const OpTime& op) {
  std::ostringstream out;
  out << R"({"op": )" << json(op.op) << R"(, "calls": )" << op.calls << R"(, "seconds": )"
      << op.seconds << '}';
  return out.str();
}

template <class T>
std::string json(const std::vector<T>& items) {
  std::string list;
  for (const T& item : items) list += (list.empty() ? "" : ", ") + json(item);
  return '[' + list + ']';
}

}  // namespace

std::string as_json(const Report& report) {
  const Generation& result = report.done;
  std::ostringstream out;
  const auto field = [&](const char* name, const auto& value) {
    out << (out.tellp() == 0 ? "{\"" : ", \"") << name << "\": " << value;
  };
  field("prompt", json(result.prompt));
  field("tokens", json(result.tokens));
  field("text", report.has_text ? json(result.text) : "null");
  field("stop_reason", json(name_of(result.stop_reason)));
  field("cached_tokens", result.cached_tokens);
  field("prefill_seconds", result.prefill_seconds);
  field("decode_seconds", result.decode_seconds);
  field("decode_steps", result.decode_steps);
  field("load_seconds", report.load_seconds);
  field("peak_rss_bytes", peak_resident_bytes());
  if (!report.prefill_ops.empty()) {
    field("prefill_ops", json(report.prefill_ops));
    field("decode_ops", json(report.decode_ops));
  }
  return out.str() + "}\n";
}

std::string as_summary(const Report& report) {
  const Generation& result = report.done;
  std::ostringstream out;
  const size_t computed = result.prompt.size() - result.cached_tokens;
  out << std::fixed << std::setprecision(1) << "prefill " << computed << " tokens at "
      << computed / result.prefill_seconds << " tokens/s";
  if (result.decode_steps > 0) {
    out << ", decode " << result.decode_steps << " at "
        << result.decode_steps / result.decode_seconds << " tokens/s";
  }
  out << '\n';
  if (!report.prefill_ops.empty()) {
    out << "\nprefill\n" << describe_profile(report.prefill_ops, result.prefill_seconds);
  }
  if (!report.decode_ops.empty()) {
    out << "\ndecode\n" << describe_profile(report.decode_ops, result.decode_seconds);
  }
  return out.str();
}

}  // namespace opkiln::run
