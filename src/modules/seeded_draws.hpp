#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>

namespace actorpp::modules {

/// While it lives, LibTorch's random operations on this thread draw from a stream that only `key`
/// decides, and leave the global generators as they were. Seeding those would not do: workers are
/// threads, and share them with each other and with the client.
class SeededDraws {
 public:
  explicit SeededDraws(uint64_t key);
  SeededDraws(const SeededDraws&) = delete;
  SeededDraws& operator=(const SeededDraws&) = delete;
  ~SeededDraws();

  at::Generator& generator();

 private:
  uint64_t key_;
  at::Generator generator_;
  SeededDraws* outer_;
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

/// For the time of a backward. torch.utils.checkpoint replays the global generators and not a
/// layer's stream, so a draw in the forward that it repeats throws a RunError.
class RefusedRedraws {
 public:
  RefusedRedraws();
  RefusedRedraws(const RefusedRedraws&) = delete;
  RefusedRedraws& operator=(const RefusedRedraws&) = delete;
  ~RefusedRedraws();

 private:
  bool outer_;
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

}  // namespace actorpp::modules
