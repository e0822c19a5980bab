#include "runtimes/executorch/delegate.h"

#include <executorch/runtime/backend/interface.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "opkiln/executorch.h"
#include "runtimes/cuda/graph_host.h"
#include "runtimes/executorch/adapter.h"
#include "runtimes/executorch/tensors.h"
#include "runtimes/executorch/threads.h"
#include "runtimes/executorch/weights.h"
#include "runtimes/metal/graph_host.h"

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;
using Arguments = et::Span<et::EValue*>;

thread_local cuda::GraphHost* loaded_graph = nullptr;

// A device's host, with a graph and ExecuTorch's threads.
template <class Host>
class LoadedGraph : public Host {
 protected:
  Status read_blob(const et::FreeableBuffer& blob, bool describes_bound_values) {
    graph::Graph graph;
    OPKILN_TRY(graph::read_graph(blob.data(), blob.size(), graph));
    OPKILN_REQUIRE(graph.bindings.size() == (describes_bound_values ? graph.bound_count : 0),
                   "the graph is for another delegate");
    return executor_.load(std::move(graph),
                          [](const std::string& name) { return registry().find(name); });
  }

  Status begin_call(Arguments arguments, size_t inputs) {
    const size_t outputs = executor_.graph().outputs.size();
    const auto is_tensor = [](const et::EValue* value) {
      return value->isTensor() && value->toTensor().dim() <= kMaxRank;
    };
    OPKILN_REQUIRE(arguments.size() == inputs + outputs &&
                       std::all_of(arguments.begin(), arguments.end(), is_tensor),
                   "its graph takes %zu tensors and gives %zu, which the program doesn't pass",
                   inputs, outputs);
    inputs_.assign(inputs, {});
    for (size_t index = 0; index < inputs; ++index) {
      inputs_[index].rank = static_cast<int32_t>(arguments[index]->toTensor().dim());
      OPKILN_TRY(describe(arguments[index]->toTensor(), "an input", inputs_[index]));
    }
    threads_ = std::max(pool_size(), 1);
    return Status::success();
  }

  Status place_output(Arguments arguments, size_t index, TensorView& view) const {
    return prepare_output(arguments[inputs_.size() + index]->toTensor(), "an output", view);
  }

  graph::Executor& executor() { return executor_; }
  const std::vector<TensorView>& inputs() const { return inputs_; }

 private:
  int threads() const override { return threads_; }
  void run_workers(int workers, void* data, typename Host::Work work) override {
    run_on_pool(workers, data, work);
  }

  graph::Executor executor_;
  std::vector<TensorView> inputs_;
  int threads_ = 1;
};

class MetalGraph final : public LoadedGraph<metal::GraphHost> {
 public:
  static constexpr const char* kName = kMetalDelegate;

  Status parse(const et::FreeableBuffer& blob) { return read_blob(blob, false); }
  static Status prepare(const et::NamedDataMap* /*weights*/) { return Status::success(); }

  Status execute(Arguments arguments) {
    OPKILN_TRY(begin_call(arguments, executor().graph().bound_count));
    OPKILN_TRY(run(executor(), inputs(), registry().isa()));
    for (size_t index = 0; index < executor().graph().outputs.size(); ++index) {
      TensorView target = executor().output(index);
      const metal::Bytes result(target);
      OPKILN_TRY(place_output(arguments, index, target));
      std::copy(result.begin, result.end, target.as<char>());
    }
    return Status::success();
  }
};

class CudaGraph final : public LoadedGraph<cuda::GraphHost> {
 public:
  static constexpr const char* kName = kCudaDelegate;

  Status parse(const et::FreeableBuffer& blob) { return read_blob(blob, true); }

  Status prepare(const et::NamedDataMap* weights) {
    const auto fetch = [&](const graph::Binding& binding, Device place, cuda::Memory& weight) {
      return fetch_weight(weights, binding, place, weight);
    };
    OPKILN_TRY(load(executor(), why_not_on_cuda() == nullptr, fetch));
    loaded_graph = this;
    return Status::success();
  }

  Status execute(Arguments arguments) {
    OPKILN_TRY(begin_call(arguments, input_count()));
    return run(inputs(), registry().isa(), [&](size_t index, TensorView& view) {
      return place_output(arguments, index, view);
    });
  }
};

template <class Graph>
class Delegate final : public et::BackendInterface {
 public:
  static Status install() {
    static const et::Error kError = et::register_backend({Graph::kName, new Delegate});
    OPKILN_REQUIRE(kError == et::Error::Ok, "ExecuTorch can't register the delegate %s",
                   Graph::kName);
    return Status::success();
  }

  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec> /*specs*/) const override {
    auto graph = std::make_unique<Graph>();
    et::Error error = reported(graph->parse(*blob), et::Error::InvalidProgram);
    blob->Free();
    if (error != et::Error::Ok) return error;
    error = reported(graph->prepare(context.get_named_data_map()),
                     et::Error::DelegateMemoryAllocationFailed);
    if (error != et::Error::Ok) return error;
    return graph.release();
  }

  et::Error execute(et::BackendExecutionContext& /*context*/, et::DelegateHandle* handle,
                    Arguments arguments) const override {
    return reported(static_cast<Graph*>(handle)->execute(arguments), et::Error::InvalidArgument);
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Graph*>(handle); }

 private:
  static et::Error reported(const Status& status, et::Error error) {
    if (status.ok()) return et::Error::Ok;
    report_error(std::string(Graph::kName) + ": " + status.message());
    return error;
  }
};

}  // namespace

Status register_delegates() {
  OPKILN_TRY(Delegate<MetalGraph>::install());
  return Delegate<CudaGraph>::install();
}

cuda::GraphHost* take_loaded_graph() { return std::exchange(loaded_graph, nullptr); }

}  // namespace opkiln::executorch_runtime
