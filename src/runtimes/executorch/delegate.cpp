#include "runtimes/executorch/delegate.h"

#include <executorch/runtime/backend/interface.h>

#include <algorithm>
#include <memory>

#include "runtimes/executorch/adapter.h"
#include "runtimes/executorch/tensors.h"
#include "runtimes/executorch/threads.h"
#include "runtimes/metal/graph_host.h"

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;
using Arguments = et::Span<et::EValue*>;

class LoadedGraph final : public metal::GraphHost {
 public:
  Status load(const et::FreeableBuffer& blob) {
    graph::Graph graph;
    OPKILN_TRY(graph::read_graph(blob.data(), blob.size(), graph));
    return executor_.load(std::move(graph),
                          [](const std::string& name) { return registry().find(name); });
  }

  Status execute(Arguments arguments) {
    const size_t inputs = executor_.graph().bound_count;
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
    OPKILN_TRY(run(executor_, inputs_, registry().isa()));
    for (size_t index = 0; index < outputs; ++index) {
      TensorView target = executor_.output(index);
      const metal::Bytes result(target);
      OPKILN_TRY(prepare_output(arguments[inputs + index]->toTensor(), "an output", target));
      std::copy(result.begin, result.end, target.as<char>());
    }
    return Status::success();
  }

 private:
  int threads() const override { return threads_; }
  void run_workers(int workers, void* data, Work work) override {
    run_on_pool(workers, data, work);
  }

  graph::Executor executor_;
  std::vector<TensorView> inputs_;
  int threads_ = 1;
};

et::Error reported(const Status& status, et::Error error) {
  if (status.ok()) return et::Error::Ok;
  report_error(std::string(kMetalDelegate) + ": " + status.message());
  return error;
}

class Delegate final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& /*context*/,
                                       et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec> /*specs*/) const override {
    auto graph = std::make_unique<LoadedGraph>();
    const et::Error error = reported(graph->load(*blob), et::Error::InvalidProgram);
    blob->Free();
    if (error != et::Error::Ok) return error;
    return graph.release();
  }

  et::Error execute(et::BackendExecutionContext& /*context*/, et::DelegateHandle* handle,
                    Arguments arguments) const override {
    return reported(static_cast<LoadedGraph*>(handle)->execute(arguments),
                    et::Error::InvalidArgument);
  }

  void destroy(et::DelegateHandle* handle) const override {
    delete static_cast<LoadedGraph*>(handle);
  }
};

}  // namespace

Status register_delegate() {
  static const et::Error error = et::register_backend({kMetalDelegate, new Delegate});
  OPKILN_REQUIRE(error == et::Error::Ok, "ExecuTorch can't register the delegate %s",
                 kMetalDelegate);
  return Status::success();
}

}  // namespace opkiln::executorch_runtime
