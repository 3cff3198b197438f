#include "examples/check/plain.hpp"

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using namespace actorpp;
using Tensors = std::map<std::string, at::Tensor>;

Tensors copy_of(Tensors tensors) {
  for (auto& [name, tensor] : tensors) tensor = tensor.detach().clone();
  return tensors;
}

void assign(const Tensors& tensors, const Tensors& from) {
  for (const auto& [name, tensor] : tensors) tensor.detach().copy_(from.at(name));
}

class PlainModel {
 public:
  explicit PlainModel(const Model& model) : model_(&model) {
    for (const Layer& layer : model.layers) {
      const auto& module = layers_.emplace_back(layer.make()).module;
      if (!module) continue;
      for (const auto& item : module->named_parameters()) {
        parameters[layer.name() + "." + item.key()] = item.value();
      }
      for (const auto& item : module->named_buffers()) {
        buffers[layer.name() + "." + item.key()] = item.value();
      }
    }
  }

  /// BatchNorm sees one microbatch at a time, so the batch is cut as the runtime cuts it.
  void add_gradients(const DataSource& source, int64_t first, const Topology& topology) {
    const int64_t size = topology.train.batch_size;
    const int chunks = *topology.pipeline.chunks;
    const int replicas = *topology.parallel.replicas;
    const auto part = [&](int index, int parts) {
      const at::Tensor places = at::arange(size * index / parts, size * (index + 1) / parts);
      return places.add(first).remainder(source.size());
    };
    const auto count = [&](const at::Tensor& indices) -> double {
      return model_->count ? model_->count(source.read(indices)) : indices.numel();
    };
    const double total = count(part(0, 1));

    const Tensors before = copy_of(buffers);
    Tensors after = copy_of(buffers);
    for (int replica = 0; replica < replicas; ++replica) {
      assign(buffers, before);
      double share = 0;
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const at::Tensor indices = part(replica * chunks + chunk, replicas * chunks);
        if (indices.numel() == 0) continue;
        const Values values = forward(source.read(indices));
        if (count(indices) > 0) (model_->loss(values) * (count(indices) / total)).backward();
        share += count(indices) / total;
      }
      for (const auto& [name, buffer] : buffers) {
        if (buffer.equal(before.at(name))) continue;
        after[name] =
            buffer.is_floating_point() ? after[name] + share * (buffer - before.at(name)) : buffer;
      }
    }
    assign(buffers, after);
    for (const auto& [name, other] : model_->tied) {
      parameters.at(name).mutable_grad() =
          parameters.at(other).grad().add_(parameters.at(name).grad()).clone();
    }
  }

  Tensors parameters;
  Tensors buffers;

 private:
  Values forward(const Batch& batch) const {
    Values values;
    for (const auto& [name, tensor] : batch) values.set(name, tensor);
    for (const Layer::Instance& layer : layers_) layer.forward(values);
    return values;
  }

  const Model* model_;
  std::vector<Layer::Instance> layers_;
};

void require_same_change(const std::string& name, const at::Tensor& start,
                         const at::Tensor& expected, const at::Tensor& found) {
  if (found.equal(expected)) return;
  const auto change = (expected - start).norm().item<double>();
  const auto error = (found - expected).norm().item<double>();
  const double rounding = 1e-6 * start.norm().item<double>() + 1e-7;
  if (error <= 1e-4 * change + rounding) return;
  throw std::runtime_error(c10::str(name, " should change by ", change, ", and is off by ", error));
}

}  // namespace

PlainTraining train_in_plain_libtorch(const Runtime& runtime, const Model& model, const Data& data,
                                      const std::function<double(int64_t)>& lr) {
  const Topology& topology = runtime.topology();
  PlainModel plain(model);
  Tensors all = plain.parameters;
  all.insert(plain.buffers.begin(), plain.buffers.end());
  if (runtime.buffer_names().size() != plain.buffers.size()) {
    throw std::runtime_error("the runtime lists other buffers");
  }

  Tensors start;
  {
    Topology alone;  // a seed gives the same start on every layout
    alone.train.seed = topology.train.seed;
    Runtime untrained(alone, model, data);
    for (const auto& [name, tensor] : all) start[name] = untrained.parameter(name);
  }
  assign(all, start);

  std::vector<at::Tensor> parameters;
  for (const auto& [name, tensor] : plain.parameters) parameters.push_back(tensor);
  torch::optim::SGD sgd(
      parameters,
      torch::optim::SGDOptions(topology.optimizer.lr).momentum(topology.optimizer.momentum));
  for (int64_t step = 1; step <= runtime.steps_taken(); ++step) {
    if (lr) sgd.param_groups().front().options().set_lr(lr(step));
    sgd.zero_grad();
    plain.add_gradients(data.train, (step - 1) * topology.train.batch_size, topology);
    sgd.step();
  }
  for (auto& [name, tensor] : all) tensor = tensor.detach().to(at::kFloat);
  return {start, all};
}

void check_against_plain_libtorch(Runtime& runtime, const Model& model, const Data& data,
                                  const std::function<double(int64_t)>& lr) {
  const auto [start, end] = train_in_plain_libtorch(runtime, model, data, lr);
  bool changed = false;
  for (const auto& [name, expected] : end) {
    require_same_change(name, start.at(name), expected, runtime.parameter(name));
    changed |= !expected.equal(start.at(name));
  }
  if (!changed) throw std::runtime_error("nothing was trained");
}
