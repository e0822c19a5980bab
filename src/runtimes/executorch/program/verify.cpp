#include "runtimes/executorch/program/verify.h"

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>
#include <executorch/runtime/core/exec_aten/util/tensor_dimension_limit.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <set>

#include "runtimes/executorch/schema.h"

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;
using schema::InstructionType;
using schema::ValueType;
using Table = FlatBuffer::Table;

// What python/opkiln/_executorch/saving.py appends: this, the structure's size and its CRC-32.
constexpr std::string_view kChecksumMark = "opkilnCK";
constexpr size_t kChecksumBytes = 16;

struct Extent {
  uint64_t offset;
  uint64_t size;
};

// The extended header, which a program with segments has.
struct Header {
  uint64_t structure_size;
  uint64_t segments_start;
};

Header read_header(std::string_view lead, uint64_t file_size) {
  FlatBuffer buffer(lead);
  if (lead.substr(8, 4) != "eh00") return {file_size, file_size};
  return {buffer.read<uint64_t>(16), buffer.read<uint64_t>(24)};
}

uint32_t crc32(std::string_view bytes) {
  std::array<uint32_t, 256> table = {};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t value = byte;
    for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ (value % 2 != 0 ? 0xedb88320 : 0);
    table[byte] = value;
  }
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = crc >> 8 ^ table[static_cast<uint8_t>(crc ^ byte)];
  return ~crc;
}

// A file from opkiln 0.1, or from another writer, has none.
void verify_checksum(const ProgramFile& file, std::string_view structure) {
  const size_t size = std::min<uint64_t>(file.length(), kChecksumBytes);
  const Pages tail = file.read(file.length() - size, size);
  const size_t mark = tail.bytes().find(kChecksumMark);
  if (mark == std::string_view::npos) return;
  expect(size - mark == kChecksumBytes, "it ends inside its checksum");
  FlatBuffer numbers(tail.bytes());
  expect(crc32(structure.substr(0, numbers.read<uint32_t>(8))) == numbers.read<uint32_t>(12),
         "its checksum is wrong");
}

template <class T>
const T& item(const std::vector<T>& items, int64_t index, const char* fault) {
  expect(index >= 0 && static_cast<size_t>(index) < items.size(), fault);
  return items[index];
}

// The data that methods refer to.
class Data {
 public:
  Data(const ProgramFile& file, std::string_view structure, FlatBuffer& buffer)
      : file_(file), buffer_(buffer) {
    const Table root = buffer.root();
    const uint64_t start = read_header(structure, file.length()).segments_start;
    for (const Table segment : buffer.tables(root, schema::program::kSegments)) {
      const Extent extent = {buffer.number<uint64_t>(segment, 0),
                             buffer.number<uint64_t>(segment, 1)};
      expect(file.holds(start, extent.offset) && file.holds(start + extent.offset, extent.size),
             "its data runs past the end of the file");
      segments_.push_back({start + extent.offset, extent.size});
    }
    for (const Table named : buffer.tables(root, schema::program::kNamedData)) {
      expect(buffer.child(named, 0) != 0, "a piece of data has no name");
      named_.emplace(buffer.bytes(named, 0), segment(buffer.number<uint32_t>(named, 1)).size);
    }
    for (const Table constant : buffer.tables(root, schema::program::kConstantBuffers)) {
      constants_.push_back({0, buffer.bytes(constant, 0).size()});
    }
    const auto in_segment = pieces_of(buffer.child(root, schema::program::kConstantSegment));
    if (!in_segment.empty()) constants_ = in_segment;
    for (const Table pieces : buffer.tables(root, schema::program::kMutableSegments)) {
      initial_values_.push_back(pieces_of(pieces));
    }
    inline_blobs_ = buffer.tables(root, schema::program::kDelegateData);
  }

  // An extent's size here is the room from its start to the end of its segment.
  const Extent& constant(uint32_t index) const {
    return item(constants_, index, "a constant is missing");
  }
  const Extent& initial_value(int64_t segment, uint32_t index) const {
    const char* fault = "a buffer's first value is missing";
    return item(item(initial_values_, segment, fault), index, fault);
  }

  // Returns how many tensors a call must pass, if that is known.
  std::optional<size_t> verify_delegate(Table delegate) const {
    const Table processed = buffer_.child(delegate, schema::delegate::kProcessed);
    expect(processed != 0, "a delegate has no data");
    for (const Table spec : buffer_.tables(delegate, schema::delegate::kCompileSpecs)) {
      expect(buffer_.child(spec, 0) != 0 && buffer_.child(spec, 1) != 0,
             "a delegate's option is incomplete");
    }
    const bool is_xnnpack = buffer_.name(delegate, schema::delegate::kId) == "XnnpackBackend";
    const auto index = buffer_.number<uint32_t>(processed, 1);
    if (buffer_.number<uint8_t>(processed, 0) == 0) {
      const auto blob = buffer_.bytes(item(inline_blobs_, index, "a delegate has no data"), 0);
      expect(!blob.empty(), "a delegate has no data");
      return is_xnnpack ? std::optional(verify_xnnpack(blob, named_)) : std::nullopt;
    }
    const Extent& blob = segment(index);
    if (!is_xnnpack) return std::nullopt;
    return verify_xnnpack(file_.read(blob.offset, blob.size).bytes(), named_);
  }

 private:
  const Extent& segment(uint32_t index) const {
    return item(segments_, index, "a segment is missing");
  }

  std::vector<Extent> pieces_of(Table subsegments) const {
    std::vector<Extent> pieces;
    for (const uint64_t offset : buffer_.numbers<uint64_t>(subsegments, 1)) {
      // A program with no constants lists a placeholder, and perhaps no segment.
      const uint64_t size =
          segments_.empty() ? 0 : segment(buffer_.number<uint32_t>(subsegments, 0)).size;
      expect(offset <= size, "a constant starts outside its segment");
      pieces.push_back({offset, size - offset});
    }
    return pieces;
  }

  const ProgramFile& file_;
  FlatBuffer& buffer_;
  std::vector<Extent> segments_;
  std::vector<Extent> constants_;
  std::vector<std::vector<Extent>> initial_values_;
  std::vector<Table> inline_blobs_;
  NamedSizes named_;
};

class MethodVerifier {
 public:
  MethodVerifier(FlatBuffer& buffer, const Data& data, Table plan)
      : buffer_(buffer), data_(data), plan_(plan) {}

  void verify() {
    for (int field = schema::plan::kValues; field <= schema::plan::kArenaSizes; ++field) {
      expect(buffer_.child(plan_, field) != 0, "a method is incomplete");
    }
    arenas_ = buffer_.numbers<int64_t>(plan_, schema::plan::kArenaSizes);
    read_values();
    // The caller gives memory to the inputs and outputs that have none.
    for (const int field : {schema::plan::kInputs, schema::plan::kOutputs}) {
      for (const int32_t index : buffer_.numbers<int32_t>(plan_, field)) {
        value(index).lacks_memory = false;
      }
    }
    for (const Table op : buffer_.tables(plan_, schema::plan::kOperators)) {
      expect(buffer_.child(op, 0) != 0 && buffer_.child(op, 1) != 0, "an operator has no name");
      operators_.push_back(schema::operator_name(buffer_, op));
    }
    for (const Table delegate : buffer_.tables(plan_, schema::plan::kDelegates)) {
      delegate_arguments_.push_back(data_.verify_delegate(delegate));
    }
    for (const Table chain : buffer_.tables(plan_, schema::plan::kChains)) {
      const std::vector<Table> instructions = buffer_.tables(chain, 2);
      for (const Table instruction : instructions) verify_step(instruction, instructions.size());
    }
  }

 private:
  struct Value {
    ValueType type;
    Table table;
    bool lacks_memory = false;
    std::vector<int32_t> tensors = {};  // Those of a list.
  };

  Value& value(int64_t index) {
    item(values_, index, "a value is missing");
    return values_[index];
  }

  void read_values() {
    for (const Table entry : buffer_.tables(plan_, schema::plan::kValues)) {
      const auto type = static_cast<ValueType>(buffer_.number<uint8_t>(entry, 0));
      expect(type >= ValueType::kNull && type <= ValueType::kOptionalTensorList,
             "a value has an unknown type");
      values_.push_back({type, buffer_.child(entry, 1)});
    }
    for (Value& each : values_) {
      if (each.type == ValueType::kTensor) each.lacks_memory = !verify_tensor(each.table);
      if (each.type == ValueType::kIntList) {
        for (const int64_t index : buffer_.numbers<int64_t>(each.table, 0)) {
          expect(value(index).type == ValueType::kInt, "a list of numbers holds something else");
        }
      }
      if (each.type < ValueType::kTensorList) continue;
      const bool is_optional = each.type == ValueType::kOptionalTensorList;
      for (const int32_t index : buffer_.numbers<int32_t>(each.table, 0)) {
        if (is_optional && (index == -1 || value(index).type == ValueType::kNull)) continue;
        // ExecuTorch builds the values in order.
        expect(value(index).type == ValueType::kTensor && &value(index) < &each,
               "a list of tensors holds something else");
        each.tensors.push_back(index);
      }
    }
  }

  // Returns whether it has all the memory that it needs.
  bool verify_tensor(Table tensor) {
    using namespace schema::tensor;
    const auto type =
        static_cast<::executorch::aten::ScalarType>(buffer_.number<int8_t>(tensor, kScalarType));
    expect(et::isValid(type), "a tensor has an unknown dtype");
    const auto sizes = buffer_.numbers<int32_t>(tensor, kSizes);
    const auto order = buffer_.numbers<uint8_t>(tensor, kDimOrder);
    std::array<uint8_t, et::kTensorDimensionLimit> dims = {};
    std::iota(dims.begin(), dims.end(), 0);
    expect(
        sizes.size() <= dims.size() && std::is_permutation(order.begin(), order.end(), dims.begin(),
                                                           dims.begin() + sizes.size()),
        "a tensor's dimensions don't match their order");
    const uint64_t element = et::elementSize(type);
    uint64_t bytes = element;
    for (const int32_t size : sizes) {
      expect(size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes), "a tensor is too large");
    }
    const auto expect_room = [&](const Extent& room, uint64_t alignment) {
      expect(bytes <= room.size && room.offset % alignment == 0, "a tensor overruns its memory");
    };
    const auto data = buffer_.number<uint32_t>(tensor, kDataIndex);
    const Table allocation = buffer_.child(tensor, kAllocation);
    const Table extra = buffer_.child(tensor, kExtraInfo);
    const bool is_external = buffer_.number<uint8_t>(extra, 2) != 0;
    if (allocation == 0) {
      if (data != 0 && !is_external) expect_room(data_.constant(data), element);
      return data != 0 || is_external || bytes == 0;
    }
    const auto id = buffer_.number<uint32_t>(allocation, 0);
    const int64_t arena = item(arenas_, id, "a tensor's arena is missing");
    const uint64_t offset = uint64_t{buffer_.number<uint32_t>(allocation, 2)} << 32 |
                            buffer_.number<uint32_t>(allocation, 1);
    expect(id != 0 && arena >= 0 && offset <= static_cast<uint64_t>(arena),
           "a tensor starts outside its arena");
    expect_room({offset, arena - offset}, element);
    if (data != 0 && !is_external) {
      expect_room(data_.initial_value(buffer_.number<int64_t>(extra, 0), data), 1);
    }
    return true;
  }

  void verify_step(Table instruction, size_t instruction_count) {
    const auto type = static_cast<InstructionType>(buffer_.number<uint8_t>(instruction, 0));
    const Table step = buffer_.child(instruction, 1);
    const auto first = buffer_.number<int32_t>(step, 0);
    if (type == InstructionType::kKernelCall) {
      const auto arguments = buffer_.numbers<int32_t>(step, 1);
      const std::string& name = item(operators_, first, "an operator is missing");
      // A view points its result at the memory of its first argument.
      if (!arguments.empty() && name == "executorch_prim::et_view.default") {
        expect_memory(arguments[0]);
        value(arguments.back()).lacks_memory = false;
      }
      for (const int32_t index : arguments) expect_memory(index);
    } else if (type == InstructionType::kDelegateCall) {
      const auto arguments = buffer_.numbers<int32_t>(step, 1);
      const auto& needed = item(delegate_arguments_, first, "a delegate is missing");
      expect(arguments.size() >= needed.value_or(0), "a delegate's call lacks arguments");
      for (const int32_t index : arguments) expect_memory(index);
    } else if (type == InstructionType::kMove) {
      expect_memory(first);
      value(buffer_.number<int32_t>(step, 1)).lacks_memory = false;
    } else if (type == InstructionType::kJumpFalse) {
      expect_memory(first);
      expect(buffer_.number<uint32_t>(step, 1) <= instruction_count, "a jump leaves its method");
    } else {
      expect(type == InstructionType::kFree, "an instruction has an unknown type");
    }
  }

  void expect_memory(int32_t index) {
    const auto lacks = [&](int32_t each) { return value(each).lacks_memory; };
    const std::vector<int32_t>& listed = value(index).tensors;
    expect(!lacks(index) && std::none_of(listed.begin(), listed.end(), lacks),
           "a tensor has no memory");
  }

  FlatBuffer& buffer_;
  const Data& data_;
  Table plan_;
  std::vector<int64_t> arenas_;
  std::vector<Value> values_;
  std::vector<std::string> operators_;
  std::vector<std::optional<size_t>> delegate_arguments_;
};

}  // namespace

Pages read_structure(const ProgramFile& file) {
  const Pages lead = file.read(0, std::min<uint64_t>(file.length(), 32));
  if (!schema::is_program(lead.bytes())) {
    throw std::runtime_error(file.path() + " is not an ExecuTorch program");
  }
  return file.read(
      0, std::max<uint64_t>(read_header(lead.bytes(), file.length()).structure_size, lead.size()));
}

void verify_program(const ProgramFile& file, std::string_view structure) {
  verify_checksum(file, structure);
  FlatBuffer buffer(structure);
  const Data data(file, structure, buffer);
  std::set<std::string> names;
  for (const Table plan : buffer.tables(buffer.root(), schema::program::kPlans)) {
    const std::string name(buffer.bytes(plan, schema::plan::kName));
    expect(!name.empty() && name.find('\0') == std::string::npos && names.insert(name).second,
           "a method has no name of its own");
    MethodVerifier(buffer, data, plan).verify();
  }
  expect(!buffer.damaged(), "a table lies outside the file");
}

}  // namespace opkiln::executorch_runtime
