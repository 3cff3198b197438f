#pragma once

#include <ATen/core/Tensor.h>

#include <any>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/data.hpp"
#include "actorpp/error.hpp"
#include "actorpp/events.hpp"
#include "actorpp/model.hpp"
#include "actorpp/objective.hpp"
#include "actorpp/optimizer.hpp"
#include "actorpp/sampling.hpp"
#include "actorpp/topology.hpp"

namespace actorpp {

template <class Handle>
inline constexpr bool is_mpi_communicator = false;

/// The ranks of a runtime: this process alone, or with actorpp/mpi.hpp any MPI_Comm.
class Communicator {
 public:
  Communicator() = default;
  template <class Handle>
    requires is_mpi_communicator<Handle>
  Communicator(Handle handle) : handle_(handle) {}

  const std::any& handle() const { return handle_; }

 private:
  std::any handle_;
};

/// From the blocks in each piece and the step just taken, to the blocks that each piece is to hold
/// from now on. It is called on the first rank, on a thread of the runtime's.
using Rebalancer =
    std::function<std::vector<int>(const std::vector<int>& blocks, const StepEvent& step)>;

struct RuntimeOptions {
  std::optional<Optimizer> optimizer;  // in place of optimizer.name
  Rebalancer rebalancer;               // in place of the one that measures

  /// Only evaluate, generate and read the newest weights. Nothing is written or locked.
  bool inference = false;
  /// Resume although the data, optimizer, seed or batch size changed.
  bool allow_changes = false;
  /// Nothing else calls MPI while this runtime lives, so MPI_THREAD_SERIALIZED will do.
  bool exclusive_mpi = false;

  /// On the first rank these get what `actorpp run` prints, perhaps from another thread.
  std::ostream* console = nullptr;
  bool console_is_terminal = false;
  Notify on_warning;

  /// A rank has died, frozen or stalled, so the job cannot end in order: call MPI_Abort. It is
  /// called on a thread of the runtime's. If it is empty or returns, calls throw RunError.
  Notify on_lost_rank;

  /// Start again in a folder that holds a run. Only what that run wrote is removed.
  bool overwrite = false;

  /// In place of the loss of train.objective, which still says what the records are.
  std::optional<Objective> objective;
};

struct Generation {
  std::string text;
  std::vector<int64_t> token_ids;  // the new ones
};

/// Trains a model on the ranks of a communicator. docs/library.md describes it.
///
/// Every rank makes the same calls in the same order, from one thread at a time, and gets the same
/// results and the same InputError or RunError. Files are written only if the topology names
/// `output.dir`, and a checkpoint there is resumed.
class Runtime {
 public:
  using Callback = std::function<void(const Event&)>;

  /// The topology's own [model] and [data].
  explicit Runtime(const Topology& topology, RuntimeOptions options = {});
  Runtime(const Topology& topology, const Communicator& ranks, RuntimeOptions options = {});
  Runtime(const Topology& topology, Model model, Data data, RuntimeOptions options = {});
  Runtime(const Topology& topology, Model model, Data data, const Communicator& ranks,
          RuntimeOptions options = {});
  Runtime(Runtime&&) noexcept;
  Runtime& operator=(Runtime&&) noexcept;
  /// Waits for a checkpoint that is being written, and ends the runtime on every rank.
  ~Runtime();

  /// The steps up to train.steps, then `finish`. Once `stop` is true on any rank, it saves after
  /// the step that is under way and returns. A callback or a signal handler may set it.
  EndEvent train();
  EndEvent train(const std::atomic<bool>& stop);
  EndEvent train(const std::atomic<bool>&&) = delete;  // a plain bool would be read only once

  /// One step on the data's next samples, or on a whole batch, the same on every rank. Then
  /// whichever checkpoint, evaluation or move is due.
  StepEvent step();
  StepEvent step(const Batch& batch);
  /// A step's two halves, between which gradients can be read.
  StepEvent backward();
  StepEvent backward(const Batch& batch);
  StepEvent update();
  /// Ends one's own loop: the last checkpoint, the export, the last evaluation and the report.
  EndEvent finish();

  EvalEvent evaluate();
  EvalEvent evaluate(const Batch& batch);
  /// Returns the checkpoint's folder, once it is durable.
  std::filesystem::path save();

  /// For a built-in model. Both stop after an end token.
  Generation generate(const std::string& prompt, const Sampling& sampling = {});
  std::vector<int64_t> generate(const std::vector<int64_t>& prompt, const Sampling& sampling = {});
  /// The assistant's answer to a user's message, which goes through the chat template.
  Generation chat(const std::string& message, const Sampling& sampling = {});

  /// Whole fp32 copies on the CPU, whatever the layout. A gradient is as it was before clipping.
  at::Tensor parameter(const std::string& name);
  at::Tensor gradient(const std::string& name);

  // The rest concern this rank alone.

  /// For the updates from now on, and the same on every rank. Empty: the topology's schedule again.
  void set_learning_rate(std::optional<double> lr);
  /// Adds a callback. It runs on the calling thread, within the calls above, and makes none itself.
  void on_event(Callback callback);
  /// Likewise, for each sample of every evaluation, once and in order. For a built-in model.
  void on_prediction(std::function<void(const Prediction&)> callback);
  /// Likewise, for each token as it is generated.
  void on_token(std::function<void(int64_t token)> callback);
  /// Likewise on the first rank, for the parts of a Generation's text as they come.
  void on_text(std::function<void(const std::string& more)> callback);

  std::vector<std::string> parameter_names() const;
  /// Your own modules' buffers, which `parameter` reads too.
  std::vector<std::string> buffer_names() const;
  /// Those of a resumed checkpoint included.
  int64_t steps_taken() const;
  /// With each `auto` resolved, and train.epochs as steps.
  const Topology& topology() const;
  int rank() const;
  int ranks() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Makes CPU tensors reuse freed memory, which speeds up steps. It replaces LibTorch's allocator
/// for the whole process, so only the program calls it, before it makes tensors or threads.
void use_pooled_allocator();

}  // namespace actorpp
