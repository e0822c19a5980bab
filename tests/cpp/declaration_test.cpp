#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <string>

#include "core/cpu_features.h"
#include "core/describe.h"
#include "core/registry.h"
#include "opkiln/executorch.h"
#include "opkiln/op.h"
#include "support/harness.h"

namespace opkiln {
namespace {

struct Args {
  TensorView x;
  std::optional<TensorView> extra;
  TensorList list;
  int64_t count;
  TensorView y;
};
using Declare = std::function<void(Op<Args>&)>;

Status nothing(const Args& /*args*/, Context& /*context*/) { return Status::success(); }

void declare_x(Op<Args>& op) { op.input(&Args::x, "x", "[N]", kFloats, "In."); }

Declare with_output(const char* shape, DTypeRule dtype = DType::kInt64) {
  return [=](Op<Args>& op) { op.output(&Args::y, "y", shape, dtype, "Out."); };
}

// A library of one op: x, then whatever `rest` declares.
struct OneOp {
  explicit OneOp(const Declare& rest) {
    spec.name = "op";
    spec.construct_args = detail::construct_args<Args>;
    Op<Args> op(spec);
    op.doc("An op.");
    op.kernel(Device::kCpu, nothing);
    declare_x(op);
    rest(op);
  }

  detail::OpSpec spec;
  detail::OpTable table{detail::kTableVersion, "one", &spec, 1};
};

std::string mistake_in(const Declare& rest) {
  std::vector<core::Operator> ops;
  return core::compile_library(OneOp(rest).table, ops).message();
}

TEST(Declaration, GivesBothSchemas) {
  const OneOp library([](Op<Args>& op) {
    op.input(&Args::extra, "extra", "[N]", dtype_of("x"), "More.").defaults_to("None");
    with_output("[N]")(op);
  });
  std::vector<core::Operator> ops;
  ASSERT_STREQ(core::compile_library(library.table, ops).message(), "");
  EXPECT_EQ(core::functional_schema(ops[0]), "op(Tensor x, Tensor? extra=None) -> Tensor");
  EXPECT_EQ(core::out_schema(ops[0]),
            "op.out(Tensor x, Tensor? extra=None, *, Tensor(a!) out) -> Tensor(a!)");
}

Declare standing_for(const char* foreign_op) {
  return [=](Op<Args>& op) {
    op.scalar(&Args::count, "count", "How many.").defaults_to("1");
    with_output("[N]")(op);
    op.stands_for(foreign_op);
  };
}

TEST(Declaration, StandsForAnotherOp) {
  const auto inputs_of = [](const char* foreign_op) {
    const OneOp library(standing_for(foreign_op));
    std::vector<core::Operator> ops;
    EXPECT_STREQ(core::compile_library(library.table, ops).message(), "");
    EXPECT_EQ(ops.at(0).stands_for.at(0).name, "aten::a.b");
    return ops[0].stands_for[0].inputs;
  };
  EXPECT_EQ(inputs_of("aten::a.b"), (std::vector<std::string>{"x", "count"}));
  EXPECT_EQ(inputs_of("aten::a.b(_, x)"), (std::vector<std::string>{"_", "x"}));
  for (const char* text : {"", "sort", "aten.sort", "aten::", "aten::a.b.c", "aten::a(x"}) {
    EXPECT_CONTAINS(mistake_in(standing_for(text)), "it must look like");
  }
  EXPECT_CONTAINS(mistake_in(standing_for("aten::a(x, y)")), "\"y\" must be _ or an input");
  EXPECT_CONTAINS(mistake_in(standing_for("aten::a(x, x)")), "listed once");
  EXPECT_CONTAINS(mistake_in(standing_for("aten::a(count)")), "it must list x");
}

TEST(Declaration, TheOldestTableStillLoads) {
  constexpr size_t kBytes = offsetof(detail::OpSpec, stands_for);
  OneOp library(with_output("[N]"));
  std::vector<detail::OpSpec> specs(2);
  for (const int index : {0, 1}) {
    library.spec.name = index == 0 ? "first" : "second";
    std::memcpy(reinterpret_cast<char*>(specs.data()) + index * kBytes, &library.spec, kBytes);
  }
  std::vector<core::Operator> ops;
  const detail::OpTable table{detail::kOldestTableVersion, "old", specs.data(), 2};
  ASSERT_STREQ(core::compile_library(table, ops).message(), "");
  EXPECT_EQ(ops[1].full_name, "old::second");
  EXPECT_TRUE(ops[0].stands_for.empty());
}

TEST(Declaration, MistakesAreExplained) {
  EXPECT_EQ(mistake_in(with_output("[N + 1]")), "");
  EXPECT_CONTAINS(mistake_in(with_output("[N +]")),
                  "one::op is wrong: argument y: can't read its shape");
  EXPECT_CONTAINS(mistake_in(with_output("N")), "can't read its shape");
  EXPECT_CONTAINS(mistake_in(with_output("[..., ..., N]")), "can't read its shape");
  EXPECT_CONTAINS(mistake_in(with_output("[M]")), "uses M, which is neither");
  EXPECT_CONTAINS(mistake_in(with_output("[...]")), "no required input's has");
  EXPECT_CONTAINS(mistake_in(with_output("[2, at_most(N)]")), "only be the first size");
  EXPECT_CONTAINS(mistake_in(with_output("[x]")), "must be an integer");
  EXPECT_CONTAINS(mistake_in(with_output("[N]", kFloats)), "an output needs one dtype");
  EXPECT_CONTAINS(mistake_in(with_output("[N]", dtype_of("z"))), "dtype_of(\"z\")");
  EXPECT_CONTAINS(mistake_in([](Op<Args>&) {}), "needs an output");
  EXPECT_CONTAINS(mistake_in(declare_x), "declared twice");
  EXPECT_CONTAINS(mistake_in([](Op<Args>& op) { op.scalar(&Args::count, "count", ""); }),
                  "argument count: it needs a description");
  EXPECT_CONTAINS(mistake_in([](Op<Args>& op) {
                    with_output("[N]")(op);
                    op.scalar(&Args::count, "count", "Late.");
                  }),
                  "inputs must come before outputs");
  EXPECT_CONTAINS(mistake_in([](Op<Args>& op) {
                    op.input(&Args::extra, "extra", "[M]", kFloats, "Maybe.");
                    with_output("[M]")(op);
                  }),
                  "uses M, which is neither");
  EXPECT_CONTAINS(mistake_in([](Op<Args>& op) {
                    with_output("[N]")(op);
                    op.backward("missing");
                  }),
                  "backward op missing is not in this library");
}

TEST(Declaration, MistakesInListsAndBatchesAreExplained) {
  const auto list = [](const char* shape, const char* output) {
    return mistake_in([=](Op<Args>& op) {
      op.input(&Args::list, "list", shape, kFloats, "Several.");
      with_output(output)(op);
    });
  };
  EXPECT_EQ(list("[*M, N]", "[M, len(list) + 1]"), "");
  EXPECT_CONTAINS(list("[*M + 1]", "[N]"), "can't read its shape");
  EXPECT_CONTAINS(list("[N]", "[*N]"), "only a TensorList can have a size with *");
  EXPECT_CONTAINS(list("[N]", "[len(x)]"), "len(x), which must name a TensorList");
  EXPECT_CONTAINS(mistake_in([](Op<Args>& op) {
                    op.input(&Args::list, "list", "[...]", kFloats, "Several.").batchable();
                    with_output("[N]")(op);
                  }),
                  "list is batchable(), so the shape of y needs");
}

TEST(Declaration, NamesAndDefaultsThatARuntimeWouldTripOverAreRefused) {
  const auto count = [](const char* name, const char* value) {
    return mistake_in([=](Op<Args>& op) {
      op.scalar(&Args::count, name, "A number.").range(-9, 9).defaults_to(value);
      with_output("[N]")(op);
    });
  };
  EXPECT_EQ(count("count", "-4"), "");
  EXPECT_CONTAINS(count("lambda", "4"), "Python keyword");
  EXPECT_CONTAINS(count("out", "4"), "kept for the output");
  EXPECT_CONTAINS(count("count", "4.5"), "its default, 4.5, must be an integer");
  EXPECT_CONTAINS(count("count", "10"), "must be an integer in its range");
  EXPECT_CONTAINS(count("count", "None"), "std::optional");
}

TEST(Declaration, AnOpThatOnlyMutatesGetsAnEmptyOutput) {
  OneOp library([](Op<Args>& op) { op.mutated(&Args::y, "y", "[N]", kFloats, "Both."); });
  std::vector<core::Operator> ops;
  ASSERT_STREQ(core::compile_library(library.table, ops).message(), "");
  EXPECT_EQ(core::out_schema(ops[0]),
            "op.out(Tensor x, Tensor(a!) y, *, Tensor(b!) out) -> Tensor(b!)");
  library.spec.name = "op_";
  EXPECT_CONTAINS(core::compile_library(library.table, ops).message(), "end in an underscore");
}

TEST(ShapeRule, EvaluatesAsPythonDoes) {
  const auto value = [](const char* text, int64_t n) {
    core::SymbolNames symbols;
    core::ShapeRule rule;
    EXPECT_STREQ(core::parse_shape(text, symbols, rule).message(), "");
    int64_t value = 0;
    return core::evaluate(rule.sizes.at(0), &n, value) ? std::optional(value) : std::nullopt;
  };
  EXPECT_EQ(value("[2 + N * 3 - 1]", 5), 16);
  EXPECT_EQ(value("[ (2 + N) * 3 / 2 ]", 5), 10);
  EXPECT_EQ(value("[(1 - N) / 3]", 5), -2);
  EXPECT_EQ(value("[ceil_div(N, 4)]", 9), 3);
  EXPECT_EQ(value("[ceil_div(N, 4)]", 8), 2);
  EXPECT_EQ(value("[ceil_div(0 - N, 4)]", 9), -2);
  EXPECT_EQ(value("[min(N, 3) + max(N, 7)]", 5), 10);
  EXPECT_EQ(value("[4 / N]", 0), std::nullopt);
  EXPECT_EQ(value("[N * N]", int64_t{1} << 40), std::nullopt);
}

TEST(Registry, IgnoresTheSameLibraryAndRefusesATakenName) {
  int installed = 0;
  const core::Registry::Runtime runtime{[](const core::Operator&) { return false; },
                                        [&](const core::Operator&, int) {
                                          ++installed;
                                          return Status::success();
                                        }};
  const OneOp first(with_output("[N]"));
  OneOp second(with_output("[N]"));
  core::Registry registry;
  EXPECT_TRUE(registry.add(&first.table, runtime).ok());
  EXPECT_TRUE(registry.add(&first.table, runtime).ok());
  EXPECT_CONTAINS(registry.add(&second.table, runtime).message(), "another op named one::op");
  second.table.version += 1;
  EXPECT_CONTAINS(registry.add(&second.table, runtime).message(), "rebuild it");
  EXPECT_EQ(installed, 1);
}

TEST(Isa, OneThatTheProcessorLacksIsAnError) {
  core::Isas ice_lake;
  for (const Isa isa : {Isa::kReference, Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Vnni}) {
    ice_lake.set(static_cast<int>(isa));
  }
  Isa chosen = Isa::kReference;
  EXPECT_TRUE(core::choose_isa(nullptr, ice_lake, chosen).ok());
  EXPECT_EQ(chosen, Isa::kAvx512Vnni);
  EXPECT_TRUE(core::choose_isa("AVX2", ice_lake, chosen).ok());
  EXPECT_EQ(chosen, Isa::kAvx2);
  for (const char* name : {"avxvnni", "amx", "neon"}) {
    EXPECT_CONTAINS(core::choose_isa(name, ice_lake, chosen).message(),
                    "lacks; its best is avx512vnni");
  }
  EXPECT_CONTAINS(core::choose_isa("sse", ice_lake, chosen).message(), "OPKILN_ISA must be");
}

}  // namespace
}  // namespace opkiln
