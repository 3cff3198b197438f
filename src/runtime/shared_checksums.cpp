#include "runtime/shared_checksums.hpp"

#include <nlohmann/json.hpp>

#include "device/failure.hpp"
#include "store/manifest.hpp"

namespace actorpp {
namespace {

/// Does the first rank's next task, and returns each rank's failure there. Empty if none is left.
std::optional<std::vector<std::string>> check_own_files(Transport& transport,
                                                        const std::vector<std::string>& tasks) {
  const std::string task = transport.scatter(tasks);
  if (task.empty()) return std::nullopt;
  std::string_view rest = task;
  const auto folder = read_bytes<std::string>(rest);
  return transport.gather(failure_in([&] { check_files(folder, nlohmann::json::parse(rest)); }));
}

}  // namespace

std::filesystem::path with_shared_checksums(
    const Session& session, const std::function<std::filesystem::path(const CheckFiles&)>& find) {
  Transport& transport = session.transport();
  const auto check = [&](const std::filesystem::path& folder, const Digests& files) {
    const std::vector<Digests> shares = divide_files(files, session.ranks());
    std::vector<std::string> tasks;
    tasks.reserve(shares.size());
    for (const Digests& share : shares) {
      tasks.push_back(to_bytes(folder.string()) + nlohmann::json(share).dump());
    }
    const std::vector<std::string> failures = check_own_files(transport, tasks).value();
    // The first rank decides, as a host that cannot see the folder shows no damage.
    for (int rank = 0; rank < session.ranks(); ++rank) {
      if (!failures[rank].empty()) check_files(folder, shares[rank]);
    }
  };
  std::string outcome;
  std::vector<std::string> no_tasks;
  if (session.first()) {
    outcome = outcome_of([&] { return find(check).string(); });
    no_tasks.resize(session.ranks());
  }
  while (check_own_files(transport, no_tasks)) continue;
  return answer_in(transport.broadcast(outcome));
}

}  // namespace actorpp
