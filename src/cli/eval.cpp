#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/startup.hpp"
#include "report/metrics.hpp"

namespace actorpp::cli {
namespace {

std::string describe(const EvalEvent& result) {
  return fmt::format("loss {:.4f}, perplexity {:.3f}, accuracy {:.2f}% over {} tokens", result.loss,
                     result.perplexity, 100 * result.accuracy, result.tokens);
}

}  // namespace

int eval_command(const TopologyOptions& options) {
  return in_session(options, [&](const Session& session, Topology topology) {
    session.together([&] {
      if (topology.data.eval.empty())
        topology.refuse("data.eval", "is not set; name a file to score");
    });
    Startup startup = start_up(session, std::move(topology));
    const auto data = startup.setup.assignment.eval_data =
        open_data(session, startup, DataUse::Eval);
    use_latest_weights(session, startup);

    Supervision& supervision = startup.setup.supervision;
    supervision.job.kind = protocol::Job::Kind::Evaluate;
    if (session.first()) supervision.job.eval_samples = data->samples();
    supervision.on_event = [&](const Event& event) {
      if (const auto* result = std::get_if<EvalEvent>(&event)) {
        std::cout << (options.json ? report::event_line(event) : describe(*result)) << '\n';
      }
    };
    session.check(run_job(startup.setup, session.transport()));
    return 0;
  });
}

}  // namespace actorpp::cli
