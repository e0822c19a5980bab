#include "support/harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "core/call.h"
#include "core/checks.h"
#include "core/cpu_features.h"
#include "opkiln/executorch.h"
#include "support/other_device.h"

OPKILN_DECLARE_LIBRARY(sample);
OPKILN_DECLARE_LIBRARY(amx_stand_in);

namespace opkiln::testing {
namespace {

template <class Body>
auto visit_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat64:
      return body(double{});
    case DType::kInt8:
      return body(int8_t{});
    case DType::kUInt8:
    case DType::kBool:
      return body(uint8_t{});
    case DType::kInt16:
      return body(int16_t{});
    case DType::kInt32:
      return body(int32_t{});
    case DType::kInt64:
      return body(int64_t{});
    default:
      return visit_float(dtype, body);
  }
}

class TestHost final : public core::Host {
 public:
  explicit TestHost(int threads, metal::Encoder* encoder = nullptr)
      : threads_(threads), encoder_(encoder) {}

  int threads() const override { return threads_; }
  metal::Encoder* metal_encoder() override { return encoder_; }

  Status allocate_output(int index, TensorView& view) override {
    const Tensor tensor(view.dtype, {view.sizes, view.sizes + view.rank});
    view.data = tensor.view.data;
    outputs.emplace(index, tensor);
    return Status::success();
  }

  Status shrink_output(int index, const TensorView& view) override {
    outputs.at(index).view = view;
    return Status::success();
  }

  std::map<int, Tensor> outputs;

 private:
  void* borrow(int64_t bytes) override {
    void* memory = nullptr;
    if (posix_memalign(&memory, kScratchAlignment, bytes) != 0) return nullptr;
    scratch_.emplace_back(memory, std::free);
    return std::memset(memory, 0xff, bytes);
  }

  void run_workers(int workers, void* data, Work work) override {
    std::vector<std::thread> pool;
    pool.reserve(workers);
    for (int worker = 0; worker < workers; ++worker) pool.emplace_back(work, data, worker);
    for (std::thread& thread : pool) thread.join();
  }

  int threads_;
  metal::Encoder* encoder_;
  std::vector<std::shared_ptr<void>> scratch_;
};

const core::Operator& find_op(const std::string& name) {
  static const auto all = [] {
    std::map<std::string, core::Operator> by_name;
    std::vector<const detail::OpTable*> tables = {opkiln_ops_opkiln(), opkiln_ops_sample()};
#if defined(OPKILN_AMX_STAND_IN)
    tables.push_back(opkiln_ops_amx_stand_in());
#endif
    for (const detail::OpTable* table : tables) {
      std::vector<core::Operator> ops;
      const Status status = core::compile_library(*table, ops);
      if (!status.ok()) throw std::logic_error(status.message());
      for (const core::Operator& op : ops) by_name[op.full_name] = op;
    }
    return by_name;
  }();
  return all.at(name);
}

Status set_argument(const core::Argument& arg, const Value& value, core::Frame& frame) {
  return std::visit(
      [&](const auto& held) {
        if constexpr (std::is_same_v<decltype(held), const Tensor&>) {
          frame.emplace<TensorView>(arg) = held.view;
          return Status::success();
        } else {
          return frame.set(arg, held);
        }
      },
      value);
}

Status call(const core::Operator& op, const Arguments& arguments, TestHost& host, Isa isa) {
  core::Frame frame(op);
  for (const core::Argument& arg : op.args) {
    if (arguments.count(arg.name) != 0) {
      OPKILN_TRY(set_argument(arg, arguments.at(arg.name), frame));
    } else if (!arg.is_output() && !arg.optional) {
      OPKILN_TRY(frame.set_default(arg));
    }
  }
  return core::call(op, frame, host, isa);
}

}  // namespace

void expect_close(const Tensor& actual, const Tensor& expected, double absolute) {
  ASSERT_EQ(actual.shape(), expected.shape());
  const DType dtype = actual.view.dtype;
  const double relative = dtype == DType::kBFloat16  ? 0x1p-7
                          : dtype == DType::kFloat16 ? 0x1p-10
                                                     : 0;
  for (int64_t index = 0; index < actual.view.numel(); ++index) {
    const double wanted = expected.get(index);
    const double got = actual.get(index);
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    const double allowed = absolute > 0 ? absolute + relative * std::abs(wanted) : 0;
    ASSERT_NEAR(got, wanted, allowed) << "at element " << index;
  }
}

Tensor::Tensor(DType dtype, const std::vector<int64_t>& shape) : view{} {
  view.dtype = dtype;
  view.rank = static_cast<int>(shape.size());
  std::copy(shape.begin(), shape.end(), view.sizes);
  core::set_contiguous_strides(view);
  allocate(view.numel());
}

void Tensor::allocate(int64_t elements) {
  const int64_t element = size_of(view.dtype);
  storage_.reset(new char[(elements + 1) * element]);
  std::memset(storage_.get(), 0xff, (elements + 1) * element);
  view.data = storage_.get() + element;
}

Tensor Tensor::of(DType dtype, const std::vector<int64_t>& shape,
                  const std::vector<double>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t index = 0; index < tensor.view.numel(); ++index) tensor.set(index, values.at(index));
  return tensor;
}

Tensor Tensor::full(DType dtype, const std::vector<int64_t>& shape, double value) {
  Tensor tensor(dtype, shape);
  for (int64_t index = 0; index < tensor.view.numel(); ++index) tensor.set(index, value);
  return tensor;
}

Tensor Tensor::uniform(DType dtype, const std::vector<int64_t>& shape, double low, double high,
                       Random& random) {
  Tensor tensor(dtype, shape);
  const int64_t count = tensor.view.numel();
  for (int64_t index = 0; index < count; ++index) {
    tensor.set(index, low + (high - low) * static_cast<double>(random()) * 0x1p-32);
  }
  return tensor;
}

Tensor Tensor::scattered(Random& random) const {
  std::vector<int> order(view.rank);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  Tensor copy = *this;
  int64_t stride = between(random, 1, 2);
  for (const int dim : order) {
    copy.view.strides[dim] = stride;
    stride *= view.sizes[dim] + between(random, 0, 1);
  }
  copy.allocate(view.numel() == 0 ? 0 : copy.view.offset_of(view.numel() - 1) + 1);
  for (int64_t index = 0; index < view.numel(); ++index) copy.set(index, get(index));
  return copy;
}

double Tensor::get(int64_t index) const {
  return visit_dtype(view.dtype, [&](auto zero) {
    return static_cast<double>(view.as<decltype(zero)>()[view.offset_of(index)]);
  });
}

void Tensor::set(int64_t index, double value) {
  visit_dtype(view.dtype, [&](auto zero) {
    using T = decltype(zero);
    view.as<T>()[view.offset_of(index)] = static_cast<T>(value);
  });
}

std::vector<double> Tensor::values() const {
  std::vector<double> all(view.numel());
  for (size_t index = 0; index < all.size(); ++index) all[index] = get(static_cast<int64_t>(index));
  return all;
}

bool Tensor::same_bits(const Tensor& other) const {
  return shape() == other.shape() &&
         std::memcmp(view.data, other.view.data, view.numel() * size_of(view.dtype)) == 0;
}

const Tensor& Result::operator[](size_t index) const {
  if (!error.empty()) throw std::runtime_error(error);
  return outputs.at(index);
}

Result run(const std::string& name, const Arguments& arguments, Isa isa, int threads) {
  TestHost host(threads);
  Result result{call(find_op(name), arguments, host, isa).message(), {}};
  for (const auto& [index, tensor] : host.outputs) result.outputs.push_back(tensor);
  return result;
}

Result run_on_copies(const std::string& name, Arguments arguments, metal::Encoder* encoder, Isa isa,
                     int threads) {
  std::vector<Tensor> mutated;
  for (const core::Argument& arg : find_op(name).args) {
    if (arg.is_output() || !arg.is_tensor() || arguments.count(arg.name) == 0) continue;
    auto& tensor = std::get<Tensor>(arguments.at(arg.name));
    if (arg.role == core::Role::kMutated) {
      tensor = mutated.emplace_back(Tensor::of(tensor.view.dtype, tensor.shape(), tensor.values()));
    }
    if (encoder != nullptr) tensor.view.device = Device::kMetal;
  }
  TestHost host(threads, encoder);
  Result result{call(find_op(name), arguments, host, isa).message(), {}};
  for (const auto& [index, tensor] : host.outputs) result.outputs.push_back(tensor);
  result.outputs.insert(result.outputs.end(), mutated.begin(), mutated.end());
  return result;
}

std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
  for (int index = 0; index < kIsaCount; ++index) {
    if (core::detect_isas()[index]) isas.push_back(Isa{index});
  }
  return isas;
}

void expect_kernels_match_reference(const std::string& name, const Arguments& arguments,
                                    double absolute, double absolute_with_amx) {
  if (compare_other_device != nullptr) return compare_other_device(name, arguments, absolute);
  const Result reference = run_on_copies(name, arguments, nullptr);
  ASSERT_EQ(reference.error, "");
  for (const Isa isa : available_isas()) {
    SCOPED_TRACE(name_of(isa));
    const Result single =
        isa == Isa::kReference ? reference : run_on_copies(name, arguments, nullptr, isa, 1);
    const Result two = run_on_copies(name, arguments, nullptr, isa, 2);
    const Result seven = run_on_copies(name, arguments, nullptr, isa, 7);
    for (size_t output = 0; output < reference.outputs.size(); ++output) {
      expect_close(single[output], reference[output],
                   isa == Isa::kAmx ? std::max(absolute, absolute_with_amx) : absolute);
      EXPECT_TRUE(two[output].same_bits(single[output])) << "at 2 threads";
      EXPECT_TRUE(seven[output].same_bits(single[output])) << "at 7 threads";
    }
  }
}

}  // namespace opkiln::testing
