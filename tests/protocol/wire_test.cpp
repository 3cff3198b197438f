#include "protocol/wire.hpp"

#include <doctest/doctest.h>

namespace actorpp::protocol {
namespace {

template <class Kind>
Kind sent(const Kind& message) {
  std::string bytes;
  write_envelope(bytes, {{Role::Group, 5}, message, nullptr, 1.5});
  bytes += "next";
  std::string_view rest = bytes;
  const Envelope received = read_envelope(rest);
  CHECK(rest == "next");
  CHECK(received.to.role == Role::Group);
  CHECK(received.to.index == 5);
  CHECK(received.sent_at == 1.5);
  return std::get<Kind>(received.message);
}

TEST_CASE("messages cross between ranks whole") {
  CHECK(std::get<Move>(sent(Order(Move{{7, 1}, {0, 2}}))).recompute == std::vector{0, 2});
  CHECK(std::get<Decode>(sent(Order(Decode{{1, 2}, 3}))).tokens == std::vector<int64_t>{1, 2});
  CHECK(std::get<Decode>(sent(Order(Decode{.restarts = true}))).restarts);
  CHECK(sent(Done{.expert_load = {{2, {5, 0}}}}).expert_load.at(0).tokens ==
        std::vector<int64_t>{5, 0});
  CHECK(std::get<Update>(sent(Order(Update{1, 0.1, 0.2, true}))).gradient_scale == 0.2);
  CHECK(sent(StageInput{3, 65535, true}).microbatch == 65535);
  CHECK(sent(Done{.squares = {{{}, 0.1}}}).squares.at(0).sum == 0.1);
  CHECK(std::get<SumUses>(sent(Heartbeat{{{.instruction = SumUses{4}}}}).workers.at(0).instruction)
            .bucket == 4);
  CHECK(sent(Saved{1, std::string("a\0b", 3)}).receipt == std::string("a\0b", 3));
  CHECK(sent(Failure{true, "why"}).text == "why");
  CHECK(sent(Stop{Stop::Reason::BadInput, "why"}).reason == Stop::Reason::BadInput);
  const Request request{.handed = 3, .lr = 0.5, .name = "head.weight", .prompt = {1, 2}};
  CHECK(sent(Call{2, request}).request == request);
  CHECK(std::get<EndEvent>(sent(Reply{.result = EndEvent{1, true, {7}}}).result)
            .peak_memory_bytes.at(0) == 7);

  const Span span{{ActionKind::BackwardWeight, 2, 3}, 4, 5};
  const Done done = sent(Done{1, {.scored = 9}, {.layers = {{6, 0.5}}, .spans = {span}}});
  CHECK(done.tally.scored == 9);
  CHECK(done.profile.layers.at(0).forward == 0.5);
  CHECK(done.profile.spans.at(0).action == span.action);
}

}  // namespace
}  // namespace actorpp::protocol
