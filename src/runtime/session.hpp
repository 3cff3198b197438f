#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "actorpp/runtime.hpp"
#include "actors/client_mailbox.hpp"
#include "base/bytes.hpp"
#include "comm/transport.hpp"

namespace actorpp {

/// The answer of `work` or its error, as text that can go to another rank.
std::string outcome_of(const std::function<std::string()>& work);
/// Returns that answer, or throws that error as an InputError or a RunError.
std::string answer_in(const std::string& outcome, int rank = 0);

/// The ranks of a runtime, kept in step while it starts: an error on any is thrown on all.
class Session {
 public:
  /// All ranks make one. `finalizing` is called if MPI_Finalize comes before this object's end.
  Session(const Communicator& ranks, double timeout_seconds, const RuntimeOptions& options,
          std::function<void()> finalizing = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  bool first() const { return rank_ == 0; }
  Transport& transport() const { return *transport_; }
  ClientMailbox& mailbox() const { return *mailbox_; }
  /// The user's on_warning on rank 0, and a no-op on the others.
  const Notify& notify() const { return notify_; }

  /// Every rank calls these, before the actors start. Anything that may throw belongs inside one.
  void together(const std::function<void()>& work) const;
  /// Only the first rank does the work, and all get its answer.
  template <class Work>
  auto from_first(const Work& work) const {
    std::string outcome = first() ? outcome_of([&] { return to_bytes(work()); }) : "";
    return from_bytes<decltype(work())>(answer_in(transport_->broadcast(std::move(outcome))));
  }
  /// The first rank gets every rank's value, and the others get none.
  template <class Value>
  std::vector<Value> gather(const Value& value) const {
    std::vector<Value> values;
    for (const std::string& bytes : transport_->gather(to_bytes(value))) {
      values.push_back(from_bytes<Value>(bytes));
    }
    return values;
  }
  /// Each rank gets its own of the first rank's values.
  template <class Value>
  Value scatter(const std::vector<Value>& values) const {
    std::vector<std::string> texts;
    texts.reserve(values.size());
    for (const Value& value : values) texts.push_back(to_bytes(value));
    return from_bytes<Value>(transport_->scatter(texts));
  }
  /// From now on `transport` takes tensors on GPUs too, through host memory.
  void stage_gpu_tensors();

  /// Ends the transport. All ranks do, unless one is lost.
  void close();

 private:
  class FinalizeHook;

  int rank_ = 0;
  int ranks_ = 1;
  double timeout_seconds_;
  Notify notify_;
  std::shared_ptr<ClientMailbox> mailbox_;
  Notify lose_;
  std::unique_ptr<FinalizeHook> hook_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace actorpp
