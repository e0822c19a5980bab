// XNNPACK's delegate trusts the sizes and the numbering of tensors in its graph. The fields are
// those of ExecuTorch's backends/xnnpack/serialization/runtime_schema.fbs.
#include <algorithm>
#include <array>
#include <set>

#include "runtimes/executorch/flatbuffer.h"
#include "runtimes/executorch/program/verify.h"

namespace opkiln::executorch_runtime {
namespace {

using Table = FlatBuffer::Table;

enum GraphField : uint8_t { kNodes = 1, kValues, kExternalCount, kConstants = 8 };
enum TensorField : uint8_t { kType, kRank, kDims, kConstant, kExternalId, kFlags, kId };

constexpr size_t kMaxRank = 6;
constexpr uint32_t kNone = ~0U;
constexpr uint8_t kQuantizedValue = 2;

// For each XNNDatatype.
constexpr std::array<uint8_t, 15> kBits = {0, 32, 16, 8, 8, 32, 8, 32, 4, 8, 4, 8, 32, 32, 16};

// The graph, after the header "XH00" if there is one.
std::string_view graph_in(std::string_view blob) {
  expect(blob.size() >= 8, "an XNNPACK graph is empty");
  if (blob.substr(4, 4) != "XH00") return blob;
  FlatBuffer header(blob);
  const uint64_t start = header.read<uint32_t>(10);
  const uint64_t size = header.read<uint32_t>(14);
  expect(size >= 8 && start + size <= blob.size(), "an XNNPACK graph is cut short");
  return blob.substr(start, size);
}

uint64_t size_of_constant(FlatBuffer& graph, Table constant, const NamedSizes& named) {
  if (graph.child(constant, 2) == 0) return graph.number<uint64_t>(constant, 1);
  const auto found = named.find(graph.bytes(constant, 2));
  expect(found != named.end(), "an XNNPACK weight is missing");
  return found->second;
}

}  // namespace

size_t verify_xnnpack(std::string_view blob, const NamedSizes& named) {
  FlatBuffer graph(graph_in(blob));
  const Table root = graph.root();
  const std::vector<Table> constants = graph.tables(root, kConstants);
  std::set<uint32_t> ids;
  std::set<uint32_t> external_ids;
  for (const Table value : graph.tables(root, kValues)) {
    Table tensor = graph.child(value, 1);
    if (graph.number<uint8_t>(value, 0) == kQuantizedValue) tensor = graph.child(tensor, 0);
    const auto dims = graph.numbers<uint32_t>(tensor, kDims);
    expect(tensor != 0 && dims.size() <= kMaxRank &&
               dims.size() == graph.number<uint32_t>(tensor, kRank) &&
               ids.insert(graph.number<uint32_t>(tensor, kId)).second,
           "an XNNPACK tensor is malformed");
    const auto external_id = graph.number<uint32_t>(tensor, kExternalId);
    const auto constant = graph.number<uint32_t>(tensor, kConstant);
    const bool is_external = graph.number<uint32_t>(tensor, kFlags) != 0;
    expect(is_external ? constant == 0 && external_ids.insert(external_id).second
                       : external_id == kNone,
           "an XNNPACK graph's inputs and outputs are misnumbered");
    const auto type = graph.number<uint16_t>(tensor, kType);
    if (constant == 0 || constants.empty() || type >= kBits.size()) continue;
    double bits = kBits[type];
    for (const uint32_t size : dims) bits *= size;
    expect(constant < constants.size() &&
               bits / 8 <= static_cast<double>(size_of_constant(graph, constants[constant], named)),
           "an XNNPACK weight is smaller than its shape");
  }
  for (const Table node : graph.tables(root, kNodes)) {
    expect(graph.child(node, 1) != 0, "an XNNPACK node is empty");
  }
  expect(!graph.damaged(), "a table lies outside its XNNPACK graph");
  return external_ids.empty() ? 0 : size_t{*external_ids.rbegin()} + 1;
}

}  // namespace opkiln::executorch_runtime
