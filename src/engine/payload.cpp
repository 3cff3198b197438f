#include "engine/payload.hpp"

#include "ops/ops.hpp"
#include "spec/share.hpp"

namespace actorpp {
namespace {

using protocol::Payload;

constexpr std::string_view gradient_name = "gradient";

Cargo& cargo(const Payload& payload) { return *static_cast<Cargo*>(payload.get()); }

class TensorArithmetic final : public protocol::Arithmetic {
 public:
  explicit TensorArithmetic(Stream& stream) : stream_(&stream) {}

  Payload shard(const Payload& whole, int index, int count) const override {
    const at::Tensor flat = cargo(whole).values.at(gradient_name);
    const Share share = share_of(flat.numel(), index, count);
    return gradient_payload(flat.narrow(0, share.first, share.count), cargo(whole).ready);
  }
  void add(const Payload& to, const Payload& addend) const override {
    tensor_of(to).add_(tensor_of(addend));
    cargo(to).ready = stream_->mark();
  }
  void keep_larger(const Payload& to, const Payload& other) const override {
    tensor_of(to).clamp_min_(tensor_of(other));
    cargo(to).ready = stream_->mark();
  }
  void copy(const Payload& to, const Payload& from) const override {
    tensor_of(to).copy_(tensor_of(from));
    cargo(to).ready = stream_->mark();
  }
  // Reading waits for the whole stream, so the gradients are final when the group reports.
  Reading sum_of_squares(const Payload& values) const override {
    return [stream = stream_, sum = download(ops::sum_of_squares(tensor_of(values)))] {
      stream->finish();
      return sum.item<double>();
    };
  }

 private:
  at::Tensor tensor_of(const Payload& payload) const {
    stream_->await(cargo(payload).ready);
    return stream_->adopt(cargo(payload).values.at(gradient_name));
  }

  Stream* stream_;
};

}  // namespace

Values unload(const Payload& payload, Stream& stream) {
  Values values;
  if (!payload) return values;
  stream.await(cargo(payload).ready);
  for (const Value& value : cargo(payload).values) {
    values.set(value.name, stream.adopt(value.tensor), value.carries_gradient);
  }
  return values;
}

Payload gradient_payload(at::Tensor flat, Mark ready) {
  Values values;
  values.set(gradient_name, std::move(flat));
  return to_payload(std::move(values), std::move(ready));
}

std::unique_ptr<protocol::Arithmetic> make_tensor_arithmetic(Stream& stream) {
  return std::make_unique<TensorArithmetic>(stream);
}

}  // namespace actorpp
