#include "runtimes/executorch/needs.h"

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <algorithm>
#include <set>

#include "graph/graph.h"
#include "runtimes/executorch/delegate.h"
#include "runtimes/executorch/schema.h"

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;

std::string operator_remedy(const std::string& name) {
  const std::string space = name.substr(0, name.find("::"));
  if (space == "aten" || space == "dim_order_ops" || space == "executorch_prim") {
    return "link executorch::kernels_optimized (portable_ops_lib in a source build); if that "
           "lacks it, ExecuTorch has no kernel for it, so export without it";
  }
  if (space == "quantized_decomposed") {
    return "in Python, import executorch.kernels.quantized; in an app, link "
           "executorch::kernels_quantized (quantized_ops_lib in a source build)";
  }
  if (space == "llama") {
    return "in Python, import executorch.extension.llm.custom_ops.custom_ops; in an app, link "
           "custom_ops from ExecuTorch's source build";
  }
  if (space == "torchao") return "link torchao_ops_executorch from ExecuTorch's source build";
  if (space == "torchvision") return "export with opkiln.vision in place of torchvision.ops";
  const std::string link = "in an app, link " + space +
                           "::ops and call register_with_executorch(opkiln_ops_" + space + "())";
  if (space == "opkiln") return "use the version of opkiln that exported the program; " + link;
  return "in Python, import " + space + "; give opkiln-run --ops " + space + "; " + link;
}

std::string delegate_remedy(const std::string& name) {
  if (is_own_delegate(name)) return "call opkiln::register_with_executorch first";
  return name == "XnnpackBackend"
             ? "link executorch::backend_xnnpack (xnnpack_backend in a source build)"
             : "link this delegate's library, or export without its partitioner";
}

// A graph that can't be read has its own message when it is loaded.
void add_graph_operators(FlatBuffer& buffer, FlatBuffer::Table delegate,
                         std::set<std::string>& operators) {
  const auto blobs = buffer.tables(buffer.root(), schema::program::kDelegateData);
  const FlatBuffer::Table processed = buffer.child(delegate, schema::delegate::kProcessed);
  const auto index = buffer.number<uint32_t>(processed, 1);
  if (buffer.number<uint8_t>(processed, 0) != 0 || index >= blobs.size()) return;
  const std::string_view blob = buffer.bytes(blobs[index], 0);
  graph::Graph graph;
  if (!graph::read_graph(blob.data(), blob.size(), graph).ok()) return;
  for (const graph::Call& call : graph.calls) {
    const auto is_plain = [](unsigned char c) { return c > ' ' && c <= '~'; };
    if (std::all_of(call.op.begin(), call.op.end(), is_plain)) operators.insert(call.op + ".out");
  }
}

}  // namespace

bool has_kernel(const std::string& name) {
  const et::Span<const et::Kernel> kernels = et::get_registered_kernels();
  return std::any_of(kernels.begin(), kernels.end(),
                     [&](const et::Kernel& kernel) { return name == kernel.name_; });
}

Status find_needs(const void* program, size_t size, std::vector<Need>& needs) {
  const std::string_view bytes(static_cast<const char*>(program), program != nullptr ? size : 0);
  OPKILN_REQUIRE(schema::is_program(bytes), "is not an ExecuTorch program");
  FlatBuffer buffer(bytes);
  std::set<std::string> operators;
  std::set<std::string> delegated;
  std::set<std::string> delegates;
  for (const auto plan : buffer.tables(buffer.root(), schema::program::kPlans)) {
    for (const auto op : buffer.tables(plan, schema::plan::kOperators)) {
      operators.insert(schema::operator_name(buffer, op));
    }
    for (const auto delegate : buffer.tables(plan, schema::plan::kDelegates)) {
      const std::string name =
          *delegates.insert(buffer.name(delegate, schema::delegate::kId)).first;
      if (is_own_delegate(name)) add_graph_operators(buffer, delegate, delegated);
    }
  }
  OPKILN_REQUIRE(!buffer.damaged(), "is truncated or damaged");
  needs.clear();
  for (const std::string& name : operators) {
    needs.push_back({name, false, has_kernel(name), operator_remedy(name)});
  }
  for (const std::string& name : delegated) {
    if (operators.count(name) != 0) continue;
    needs.push_back({name, false, has_kernel(name), operator_remedy(name), /*is_delegated=*/true});
  }
  for (const std::string& name : delegates) {
    const bool is_registered = et::get_backend_class(name.c_str()) != nullptr;
    needs.push_back({name, true, is_registered, delegate_remedy(name)});
  }
  return Status::success();
}

}  // namespace opkiln::executorch_runtime
