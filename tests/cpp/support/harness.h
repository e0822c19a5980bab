// Runs ops with no framework, through the same core that the runtime adapters use.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <variant>
#include <vector>

#include "opkiln/isa.h"
#include "opkiln/tensor_view.h"

namespace opkiln::testing {

using Random = std::mt19937;

// Allocated to the byte and aligned only to its element, so that sanitizers see any stray access.
// New memory is all ones: NaN, or -1.
class Tensor {
 public:
  Tensor(DType dtype, const std::vector<int64_t>& shape);
  static Tensor of(DType dtype, const std::vector<int64_t>& shape,
                   const std::vector<double>& values);
  static Tensor full(DType dtype, const std::vector<int64_t>& shape, double value);
  static Tensor uniform(DType dtype, const std::vector<int64_t>& shape, double low, double high,
                        Random& random);

  // The same values, with the dimensions in a random order in memory and gaps between them.
  Tensor scattered(Random& random) const;

  double get(int64_t index) const;
  void set(int64_t index, double value);
  std::vector<double> values() const;
  std::vector<int64_t> shape() const { return {view.sizes, view.sizes + view.rank}; }
  bool same_bits(const Tensor& other) const;

  TensorView view;

 private:
  void allocate(int64_t elements);

  std::shared_ptr<char[]> storage_;
};

using Value = std::variant<int64_t, Tensor, double, bool, std::string, std::vector<int64_t>, DType>;

// By name. An argument that is left out is None if it is optional, and otherwise has its default.
using Arguments = std::map<std::string, Value>;

struct Result {
  std::string error;
  std::vector<Tensor> outputs;

  // These throw if the call failed.
  const Tensor& operator[](size_t index) const;
  const Tensor& only() const { return (*this)[0]; }
};

// `name` is as in "opkiln::linear".
Result run(const std::string& name, const Arguments& arguments, Isa isa = Isa::kReference,
           int threads = 1);

// The levels that this processor can run, the reference first.
std::vector<Isa> available_isas();

// Runs the op at each level and at 1, 2 and 7 threads. Each level must give the same bits at every
// thread count, and differ from the reference by at most `absolute` plus the output's rounding.
void expect_kernels_match_reference(const std::string& name, const Arguments& arguments,
                                    double absolute, double absolute_with_amx = 0);

template <class T>
T pick(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

inline int64_t between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random() % static_cast<uint64_t>(high - low + 1));
}

inline DType any_float(Random& random) {
  return pick(random, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace opkiln::testing

#define EXPECT_CONTAINS(text, part) EXPECT_PRED2(::opkiln::testing::contains, text, part)
