#include "graph/graph.h"

#include <gtest/gtest.h>

#include <cstring>

#include "graph/executor.h"
#include "opkiln/executorch.h"
#include "support/harness.h"

namespace opkiln::testing {
namespace {

// One call on value 0, whose result takes 16 bytes and is the output.
std::vector<int64_t> stored_graph(const char (&op)[17] = "opkiln::_swiglu\0") {
  std::vector<int64_t> words = {1, 1, 1, 16, 0, 0, 1, 1, 0, 1, 16, 1, 1};
  std::memcpy(&words[4], op, 16);
  return words;
}

Status load(const std::vector<int64_t>& words, size_t bytes, graph::Executor& executor) {
  static const auto ops = [] {
    std::vector<core::Operator> all;
    EXPECT_TRUE(core::compile_library(*opkiln_ops_opkiln(), all).ok());
    return all;
  }();
  // A copy of that very size, so that sanitizers see a read past it.
  const auto* first = reinterpret_cast<const char*>(words.data());
  const std::vector<char> data(first, first + bytes);
  graph::Graph graph;
  OPKILN_TRY(graph::read_graph(data.data(), data.size(), graph));
  return executor.load(std::move(graph), [](const std::string& name) -> const core::Operator* {
    for (const core::Operator& op : ops) {
      if (std::strcmp(op.full_name.c_str(), name.c_str()) == 0) return &op;
    }
    return nullptr;
  });
}

std::string error_of(const std::vector<int64_t>& words) {
  graph::Executor executor;
  return load(words, words.size() * sizeof(int64_t), executor).message();
}

TEST(Graph, LoadingNamesWhatIsWrong) {
  EXPECT_EQ(error_of(stored_graph()), "");
  EXPECT_EQ(error_of(stored_graph("opkiln::no_such\0")),
            "the graph calls opkiln::no_such, which is not registered");
  EXPECT_EQ(error_of(stored_graph("opkiln::_scale\0\0")),
            "opkiln::_scale: factor is missing, and has no default");
  const auto with = [](size_t index, int64_t word) {
    std::vector<int64_t> words = stored_graph();
    words[index] = word;
    return error_of(words);
  };
  EXPECT_EQ(with(0, 3), "the graph has format 3, and this opkiln reads up to 2");
  EXPECT_EQ(with(7, 2), "opkiln::_swiglu: gate_and_up is given a value of the wrong type");
  EXPECT_EQ(with(8, 1), "the graph is truncated or damaged");  // A call reads its own result.
}

TEST(Graph, BindingsDescribeTheBoundValues) {
  std::vector<int64_t> words = stored_graph();
  words[0] = 2;
  EXPECT_EQ(error_of(words), "the graph is truncated or damaged");
  words.insert(words.end(), {graph::Binding::kState, /*float16*/ 1, 2, 3, 4, /*no key*/ 0});
  graph::Executor executor;
  ASSERT_TRUE(load(words, words.size() * sizeof(int64_t), executor).ok());
  EXPECT_EQ(executor.graph().bindings.at(0).role, graph::Binding::kState);
  EXPECT_EQ(executor.graph().bindings.at(0).bytes, 24);
  words.end()[-2] = words.end()[-3] = int64_t{1} << 32;
  EXPECT_EQ(error_of(words), "the graph is truncated or damaged");
}

TEST(Graph, DamagedBytesAreRefusedOrHarmless) {
  const std::vector<int64_t> whole = stored_graph();
  const size_t size = whole.size() * sizeof(int64_t);
  graph::Executor executor;
  for (size_t bytes = 0; bytes < size; ++bytes) EXPECT_FALSE(load(whole, bytes, executor).ok());
  for (size_t bit = 0; bit < 8 * size; ++bit) {
    std::vector<int64_t> words = whole;
    words[bit / 64] ^= static_cast<int64_t>(uint64_t{1} << bit % 64);
    if (bit / 64 == 1 && bit % 64 > 8) continue;  // Millions of bound values are only slow.
    if (!load(words, size, executor).ok()) continue;
    EXPECT_GE(executor.plan().bytes, executor.graph().most_bytes.back());
  }
}

}  // namespace
}  // namespace opkiln::testing
