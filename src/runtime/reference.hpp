#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "data/batches.hpp"
#include "data/progress_bar.hpp"
#include "runtime/startup.hpp"

namespace actorpp {

/// The log-probabilities that model.source gives the sequences of one use. The workers compute
/// those that the cache lacks before they load the weights to train, so there is never a second
/// model. All ranks make one.
class Reference {
 public:
  /// Before the job starts. `needed` are the places of the samples that the run will take, and
  /// count only on the first rank. `data` is null where a rank has none.
  Reference(const Session& session, Startup& startup, std::shared_ptr<const Samples> data,
            SampleRange needed);

  /// The data, with value_names::reference once `adopt` has been called.
  std::shared_ptr<const Samples> data() const;

  int64_t missing_count() const { return std::ssize(missing_); }
  /// The sequences that are still to be scored, each as a sample.
  std::shared_ptr<const Samples> missing() const;

  /// On the first rank, for each of those in turn.
  void note(const Prediction& scored);
  /// The first rank's figures, for every rank to `adopt`.
  std::string figures() const;
  void adopt(std::string_view figures);

 private:
  void read_cache();
  void write_cache() const;

  std::shared_ptr<const Batches> batches_;
  std::shared_ptr<std::vector<double>> log_probs_;  // by sequence; NaN where it is not known
  std::vector<int64_t> missing_;
  std::filesystem::path file_;
  data::ProgressBar bar_;
  std::chrono::steady_clock::time_point written_at_ = std::chrono::steady_clock::now();
};

}  // namespace actorpp
