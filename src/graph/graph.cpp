#include "graph/graph.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "core/checks.h"

namespace opkiln::graph {
namespace {

constexpr int64_t kVersion = 1;
constexpr int64_t kVersionWithBindings = 2;
// Together they keep any sum of sizes from overflowing.
constexpr int64_t kMaxValues = int64_t{1} << 22;
constexpr int64_t kMaxValueBytes = int64_t{1} << 40;

enum Tag : uint8_t {
  kNone,
  kValue,
  kInt,
  kFloat,
  kBool,
  kString,
  kIntList,
  kDType,
  kValueList,
  kTagCount
};

// A read that is out of range gives zero, and marks the graph as damaged.
class Reader {
 public:
  Reader(const void* data, size_t size) : rest_(static_cast<const char*>(data), size) {}

  bool is_damaged() const { return is_damaged_; }
  bool is_done() const { return rest_.empty(); }

  template <class T = int64_t>
  T word() {
    T value = 0;
    is_damaged_ |= rest_.size() < sizeof(T);
    if (is_damaged_) return 0;
    std::memcpy(&value, rest_.data(), sizeof(T));
    rest_.remove_prefix(sizeof(T));
    return value;
  }

  int64_t below(int64_t end) {
    const int64_t value = word();
    is_damaged_ |= value < 0 || value >= end;
    return is_damaged_ ? 0 : value;
  }

  // Of items that each take at least `bytes` of what follows.
  size_t count(size_t bytes = sizeof(int64_t)) {
    const auto value = word<uint64_t>();
    is_damaged_ |= value > rest_.size() / bytes;
    return is_damaged_ ? 0 : value;
  }

  std::string text() {
    const size_t size = count(1);
    std::string text(rest_.substr(0, size));
    rest_.remove_prefix(size);
    return text;
  }

 private:
  std::string_view rest_;
  bool is_damaged_ = false;
};

// Only values that exist by now can be named, so a graph has no cycle.
Value read_value(Reader& reader, const Graph& graph) {
  return {static_cast<size_t>(reader.below(static_cast<int64_t>(graph.most_bytes.size())))};
}

core::Scalar read_scalar(Reader& reader, int64_t tag) {
  switch (tag) {
    case kInt:
      return reader.word();
    case kFloat:
      return reader.word<double>();
    case kBool:
      return reader.below(2) == 1;
    case kString:
      return reader.text();
    case kIntList: {
      std::vector<int64_t> values(reader.count());
      for (int64_t& value : values) value = reader.word();
      return values;
    }
    case kDType:
      return static_cast<DType>(reader.below(static_cast<int64_t>(DType::kOther)));
    default:
      return {};
  }
}

Call read_call(Reader& reader, Graph& graph) {
  Call call;
  call.op = reader.text();
  for (int64_t left = reader.below(detail::kMaxArgs + 1); left > 0; --left) {
    if (const int64_t tag = reader.below(kTagCount); tag == kValue) {
      call.operands.emplace_back(read_value(reader, graph));
    } else if (tag == kValueList) {
      std::vector<Value> values(reader.count());
      for (Value& value : values) value = read_value(reader, graph);
      call.operands.emplace_back(std::move(values));
    } else {
      call.operands.emplace_back(read_scalar(reader, tag));
    }
  }
  call.first_result = graph.most_bytes.size();
  for (int64_t left = reader.below(detail::kMaxArgs + 1); left > 0; --left) {
    graph.most_bytes.push_back(reader.below(kMaxValueBytes));
  }
  call.end_result = graph.most_bytes.size();
  return call;
}

Binding read_binding(Reader& reader) {
  Binding binding;
  binding.role = static_cast<Binding::Role>(reader.below(Binding::kRoleCount));
  TensorView& view = binding.largest;
  view.dtype = std::get<DType>(read_scalar(reader, kDType));
  view.rank = static_cast<int32_t>(reader.below(kMaxRank + 1));
  int64_t room = kMaxValueBytes / size_of(view.dtype);
  for (int dim = 0; dim < view.rank; ++dim) {
    view.sizes[dim] = reader.below(room + 1);
    room /= std::max<int64_t>(view.sizes[dim], 1);
  }
  core::set_contiguous_strides(view);
  binding.bytes = view.numel() * size_of(view.dtype);
  binding.key = reader.text();
  return binding;
}

}  // namespace

Status read_graph(const void* data, size_t size, Graph& graph) {
  Reader reader(data, size);
  const int64_t version = reader.word();
  OPKILN_REQUIRE(version == kVersion || version == kVersionWithBindings,
                 "the graph has format %" PRId64 ", and this opkiln reads up to %" PRId64, version,
                 kVersionWithBindings);
  graph = {};
  graph.bound_count = reader.below(kMaxValues);
  graph.most_bytes.resize(graph.bound_count);
  for (size_t left = reader.count(); left > 0 && !reader.is_damaged(); --left) {
    graph.calls.push_back(read_call(reader, graph));
  }
  graph.outputs.resize(reader.count());
  for (Value& output : graph.outputs) output = read_value(reader, graph);
  while (version == kVersionWithBindings && graph.bindings.size() < graph.bound_count &&
         !reader.is_damaged()) {
    graph.bindings.push_back(read_binding(reader));
  }
  OPKILN_REQUIRE(!reader.is_damaged() && reader.is_done(), "the graph is truncated or damaged");
  OPKILN_REQUIRE(static_cast<int64_t>(graph.most_bytes.size()) <= kMaxValues,
                 "a graph can have at most %" PRId64 " values", kMaxValues);
  return Status::success();
}

}  // namespace opkiln::graph
