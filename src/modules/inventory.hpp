#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "modules/made_layer.hpp"
#include "spec/model_spec.hpp"

namespace actorpp::modules {

/// The parameters and buffers of a user's layers, without their values. Throws InputError.
class Inventory {
 public:
  enum class Role { Trained, Frozen, Buffer };
  struct Entry {
    std::vector<std::string> names;
    std::vector<int64_t> shape;
    Role role = Role::Trained;
    int layer = 0;                  // of the ModelSpec
    at::Tensor opening;             // its first elements, to tell whether it is made alike again
    std::vector<int> later_layers;  // that have it under the same name
  };

  void add(const ModuleTensor& held, int layer);
  /// For layers whose tensors have whole names, which are the same only if they are tied.
  void add_or_share(const ModuleTensor& held, int layer);
  /// `where` names the setting that gave `name`, for the error.
  const Entry& at(const std::string& name, const std::string& where) const;
  /// Fills the buckets of `spec`, which has its layers.
  void lay_out(const std::map<std::string, std::string>& tied, ModelSpec& spec) const;

 private:
  std::vector<size_t> owners(const std::map<std::string, std::string>& tied) const;

  std::vector<Entry> entries_;
  std::map<std::string, size_t> by_name_;
};

at::Tensor opening_of(const at::Tensor& tensor);

/// Throws InputError unless `values` can be stored as fp32 without loss.
void require_storable(const std::string& name, const at::Tensor& values, bool buffer);

}  // namespace actorpp::modules
