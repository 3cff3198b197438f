#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "protocol/messages.hpp"

namespace actorpp::protocol {

/// "step()", as the public API has it.
std::string call_name(Request::Kind kind);

/// In a job with more workers, only the first rank's events have their lists by worker or by rank.
inline constexpr int most_workers_shared = 256;

/// What the supervisor knows of the clients: who has called, and who listens to events.
class Callers {
 public:
  Callers(int ranks, int workers) : calls_(ranks), shares_lists_(workers <= most_workers_shared) {}

  /// Returns whether every rank has called now.
  bool add(Call call);
  bool has_called(int rank) const { return calls_.at(rank).has_value(); }
  /// Once all have called: how their requests differ, if they do.
  std::optional<std::string> disagreement() const;
  const Call& first() const { return calls_.front().value(); }

  /// The reply for each client, which may then call again.
  std::vector<Envelope> reply(const Reply& reply);
  /// The event for each listener.
  std::vector<Envelope> tell(const Event& event);
  bool want_predictions() const { return !predicted_for_.empty(); }
  std::vector<Envelope> tell(const Predictions& predictions);
  std::vector<Envelope> tell(const Generated& token) { return tell(streamed_to_, token); }
  void heard() { --unheard_; }
  bool all_heard() const { return unheard_ == 0; }
  /// Steps may run one event ahead of the listeners, so that none waits for a round trip.
  bool far_behind() const { return unheard_ > std::ssize(listeners_); }

 private:
  std::vector<Envelope> tell(const std::vector<int>& ranks, const Message& message);
  /// As the ranks after the first get it.
  Event for_others(Event event) const;

  std::vector<std::optional<Call>> calls_;  // by rank
  bool shares_lists_;
  int called_ = 0;
  std::vector<int> listeners_;
  std::vector<int> predicted_for_;
  std::vector<int> streamed_to_;
  int64_t unheard_ = 0;
};

}  // namespace actorpp::protocol
