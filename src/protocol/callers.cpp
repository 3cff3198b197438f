#include "protocol/callers.hpp"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "base/overloaded.hpp"

namespace actorpp::protocol {

std::string call_name(Request::Kind kind) {
  constexpr std::array names = {"train()",    "step()",     "backward()", "update()",
                                "evaluate()", "generate()", "generate()", "parameter()",
                                "gradient()", "save()",     "finish()",   "Runtime()"};
  return names.at(static_cast<size_t>(kind));
}

bool Callers::add(Call call) {
  std::optional<Call>& place = calls_.at(call.rank);
  place = std::move(call);
  if (++called_ < std::ssize(calls_)) return false;
  listeners_.clear();
  predicted_for_.clear();
  streamed_to_.clear();
  for (const std::optional<Call>& each : calls_) {
    if (each->listens) listeners_.push_back(each->rank);
    if (each->wants_predictions) predicted_for_.push_back(each->rank);
    if (each->wants_tokens) streamed_to_.push_back(each->rank);
  }
  return true;
}

std::optional<std::string> Callers::disagreement() const {
  const Request& expected = first().request;
  for (const std::optional<Call>& call : calls_) {
    const Request& given = call->request;
    if (given == expected) continue;
    const char* difference = given.kind != expected.kind       ? ""
                             : given.lr != expected.lr         ? " with another learning rate"
                             : given.handed != expected.handed ? " with another batch"
                                                               : " with other arguments";
    return fmt::format(
        "rank 0 called {}, but rank {} called {}{}; every rank must make the same calls",
        call_name(expected.kind), call->rank, call_name(given.kind), difference);
  }
  return std::nullopt;
}

std::vector<Envelope> Callers::reply(const Reply& reply) {
  std::vector<Envelope> envelopes;
  envelopes.reserve(calls_.size());
  Reply others = reply;
  others.result = for_others(std::move(others.result));
  for (int rank = 0; rank < std::ssize(calls_); ++rank) {
    envelopes.push_back({{Role::Client, rank}, rank == supervisor_rank ? reply : others});
    calls_[rank].reset();
  }
  called_ = 0;
  return envelopes;
}

std::vector<Envelope> Callers::tell(const Event& event) {
  if (listeners_.empty()) return {};
  std::vector<Envelope> envelopes = tell(listeners_, News{for_others(event)});
  if (listeners_.front() == supervisor_rank) envelopes.front().message = News{event};
  return envelopes;
}

Event Callers::for_others(Event event) const {
  if (shares_lists_) return event;
  std::visit(Overloaded{[](StartEvent& start) { start.pids.clear(); },
                        [](StepEvent& step) { step.workers.clear(); },
                        [](EndEvent& end) {
                          end.peak_memory_bytes.clear();
                          end.held.clear();
                        },
                        [](auto&) {}},
             event);
  return event;
}

std::vector<Envelope> Callers::tell(const Predictions& predictions) {
  return tell(predicted_for_, predictions);
}

std::vector<Envelope> Callers::tell(const std::vector<int>& ranks, const Message& message) {
  std::vector<Envelope> envelopes;
  envelopes.reserve(ranks.size());
  for (const int rank : ranks) envelopes.push_back({{Role::Client, rank}, message});
  unheard_ += std::ssize(ranks);
  return envelopes;
}

}  // namespace actorpp::protocol
