#include "engine/payload.hpp"

#include "engine/share.hpp"
#include "ops/ops.hpp"

namespace actorpp {
namespace {

using protocol::Payload;

constexpr std::string_view gradient_name = "gradient";

const at::Tensor& tensor_of(const Payload& payload) {
  return static_cast<const Values*>(payload.get())->at(gradient_name);
}

class TensorArithmetic final : public protocol::Arithmetic {
 public:
  Payload shard(const Payload& whole, int index, int count) const override {
    const Share share = share_of(tensor_of(whole).numel(), index, count);
    return gradient_payload(tensor_of(whole).narrow(0, share.first, share.count));
  }
  void add(const Payload& to, const Payload& addend) const override {
    tensor_of(to).add_(tensor_of(addend).to(tensor_of(to).device()));
  }
  void keep_larger(const Payload& to, const Payload& other) const override {
    tensor_of(to).clamp_min_(tensor_of(other).to(tensor_of(to).device()));
  }
  void copy(const Payload& to, const Payload& from) const override {
    tensor_of(to).copy_(tensor_of(from));
  }
  double sum_of_squares(const Payload& values) const override {
    return ops::sum_of_squares(tensor_of(values)).item<double>();
  }
};

}  // namespace

Payload gradient_payload(at::Tensor flat) {
  Values values;
  values.set(gradient_name, std::move(flat));
  return to_payload(std::move(values));
}

const protocol::Arithmetic& tensor_arithmetic() {
  static const TensorArithmetic arithmetic;
  return arithmetic;
}

}  // namespace actorpp
