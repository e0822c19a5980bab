// Holds a method's inputs to what it was exported for. ExecuTorch keeps only each input's largest
// shape, and compares only the count of elements with it.
#pragma once

#include <string>
#include <vector>

#include "runtimes/executorch/program/value.h"

namespace opkiln::executorch_runtime {

// The constant methods that describe forward; python/opkiln/_executorch/signature.py defines them.
inline constexpr const char* kDimensionsMethod = "opkiln_input_dimensions";
inline constexpr const char* kConstraintsMethod = "opkiln_input_constraints";

class Signature {
 public:
  // `traced` has what export saw for each input; a tensor's shape is its largest. Throws Damaged.
  Signature(std::vector<Value> traced, const std::string& dimensions,
            const std::string& constraints);

  // Takes as many inputs as there are. Throws InputError.
  void check(const std::vector<Value>& inputs) const;

 private:
  // One word of an expression in postfix form: an operation, an input's size, or a number.
  struct Word {
    double (*operation)(double, double) = nullptr;
    int input = -1;
    size_t dim = 0;
    double number = 0;
  };

  struct Constraint {
    std::string text;
    std::vector<Word> words;
    size_t last_input = 0;
  };

  Constraint parse_constraint(const std::string& line) const;
  void check_tensor(size_t index, const Value& input) const;
  void check_number(size_t index, const Value& input) const;

  std::vector<Value> traced_;
  std::vector<std::string> letters_;  // For each dimension of each input: 'f' if it is fixed.
  std::vector<Constraint> constraints_;
};

}  // namespace opkiln::executorch_runtime
