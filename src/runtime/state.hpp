#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/runtime.hpp"
#include "actors/job.hpp"
#include "runtime/client_batch.hpp"
#include "runtime/recorder.hpp"
#include "runtime/reference.hpp"
#include "runtime/session.hpp"
#include "runtime/startup.hpp"
#include "store/run_folder.hpp"

namespace actorpp {

/// A Runtime from its start to its end. A call that it refuses leaves it as it was.
class Runtime::State {
 public:
  using Kind = protocol::Request::Kind;

  State(const Topology& topology, std::optional<OwnModel> own, const Communicator& ranks,
        RuntimeOptions options);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  const Session& session() const { return session_; }
  const Startup& startup() const { return startup_; }
  int64_t steps_taken() const { return steps_taken_; }
  bool is_stuck() const { return job_->is_stuck(); }

  /// Throws InputError unless such a request can be made now.
  void admit(Kind kind) const;
  Job::Answer call(protocol::Request request, const std::atomic<bool>* stop = nullptr);
  /// A step, a backward or an evaluation, on `batch` or else on the data.
  Event call_on(Kind kind, const Batch* batch);
  EndEvent train(const std::atomic<bool>& stop);
  /// A parameter or its gradient.
  at::Tensor read(Kind kind, const std::string& name);
  /// Runs `work` on rank 0 and gives every rank its result, through the running actors.
  std::string from_first(const std::function<std::string()>& work);

  void set_learning_rate(std::optional<double> lr);
  void add_callback(Callback callback);
  void add_prediction_callback(std::function<void(const Prediction&)> callback);
  void add_token_callback(std::function<void(int64_t)> callback);
  void add_text_callback(std::function<void(const std::string&)> callback);

  bool streams_text() const { return !text_callbacks_.empty(); }
  void tell_text(const std::string& more);
  /// `on_token` is called after the user's callbacks, if it is not empty.
  std::vector<int64_t> generate(protocol::Request request,
                                const std::function<void(const int64_t&)>& on_token);

 private:
  template <class Argument>
  std::function<void(const Argument&)> telling_all(
      const std::vector<std::function<void(const Argument&)>>& callbacks);
  Job::Meanwhile listening(const std::atomic<bool>* stop = nullptr);
  void choose_objective();
  std::vector<Reference> find_references();
  void complete(Reference& reference);
  void refuse_within_callback(const std::string& name) const;
  void require_data(DataUse use) const;
  void leave(const std::string& how);

  RuntimeOptions options_;
  Session session_;
  std::optional<RunLock> lock_;
  Startup startup_;
  FoundRun found_;
  std::string weights_used_;  // in inference, until the user has been told
  std::shared_ptr<DataOrBatch> train_data_;
  std::shared_ptr<DataOrBatch> eval_data_;
  std::optional<Recorder> recorder_;

  std::vector<Callback> callbacks_;
  std::vector<std::function<void(const Prediction&)>> prediction_callbacks_;
  std::vector<std::function<void(const int64_t&)>> token_callbacks_;
  std::vector<std::function<void(const std::string&)>> text_callbacks_;
  std::optional<double> lr_;
  int64_t steps_taken_ = 0;
  bool has_gradients_ = false;
  bool within_callback_ = false;
  int exceptions_at_start_;

  std::optional<Job> job_;
};

}  // namespace actorpp
