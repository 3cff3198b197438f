#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace actorpp {

/// Told of the operators that its thread runs, which may nest.
class OperatorObserver {
 public:
  virtual ~OperatorObserver() = default;
  virtual void begin(std::string_view name, double flops, double bytes) = 0;
  virtual void end() = 0;
  virtual bool within_operator() const = 0;
  /// For a LibTorch operator under way, whose results and inner products show only later.
  virtual void add_work(double flops, double bytes) = 0;
};

/// Null unless output.profile is timing this thread.
inline thread_local OperatorObserver* operator_observer = nullptr;

/// Marks an operator of ours for output.profile. `flops` counts matrix products alone. `operands`
/// are tensors or counts of bytes for all that it must read and write, so one may be named twice.
class OperatorScope {
 public:
  OperatorScope(std::string_view name, double flops, const auto&... operands)
      : observer_(operator_observer) {
    if (observer_ != nullptr) observer_->begin(name, flops, (0.0 + ... + bytes_of(operands)));
  }
  OperatorScope(const OperatorScope&) = delete;
  OperatorScope& operator=(const OperatorScope&) = delete;
  ~OperatorScope() {
    if (observer_ != nullptr) observer_->end();
  }

 private:
  static double bytes_of(size_t bytes) { return static_cast<double>(bytes); }
  static double bytes_of(const at::Tensor& x) { return bytes_of(x.defined() ? x.nbytes() : 0); }

  OperatorObserver* observer_;
};

}  // namespace actorpp
