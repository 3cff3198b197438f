#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace actorpp {

struct Value {
  std::string name;
  at::Tensor tensor;
  bool carries_gradient = false;
};

/// What one layer hands the next, or the gradients that come back under the same names. Whoever
/// holds a tensor may read it and nobody writes to it. No values at all is an empty microbatch.
class Values {
 public:
  const Value* find(std::string_view name) const {
    const auto found = std::ranges::find(values_, name, &Value::name);
    return found == values_.end() ? nullptr : &*found;
  }
  /// A handle of its own, which a later `set` or `erase` leaves alone.
  at::Tensor at(std::string_view name) const {
    if (const Value* value = find(name)) return value->tensor;
    throw std::out_of_range("no value is named " + std::string(name));
  }
  void set(std::string_view name, at::Tensor tensor, bool carries_gradient = false) {
    Value value{std::string(name), std::move(tensor), carries_gradient};
    erase(value.name);
    values_.push_back(std::move(value));
  }
  void erase(std::string_view name) {
    std::erase_if(values_, [&](const Value& value) { return value.name == name; });
  }

  bool empty() const { return values_.empty(); }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

 private:
  std::vector<Value> values_;
};

}  // namespace actorpp
