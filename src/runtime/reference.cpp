#include "runtime/reference.hpp"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/text.hpp"
#include "base/value_names.hpp"
#include "data/cache.hpp"
#include "dsl/settings.hpp"
#include "runtime/weights.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

class WithReference final : public Samples {
 public:
  WithReference(std::shared_ptr<const Batches> batches,
                std::shared_ptr<const std::vector<double>> log_probs)
      : batches_(std::move(batches)), log_probs_(std::move(log_probs)) {}

  int64_t samples() const override { return batches_->samples(); }
  std::string fingerprint() const override { return batches_->fingerprint(); }
  int64_t scored_tokens(SampleRange range) const override { return batches_->scored_tokens(range); }
  int64_t sequences(SampleRange range) const override { return batches_->sequences(range); }

  Values microbatch(SampleRange range) const override {
    Values values = batches_->microbatch(range);
    std::vector<double> own;
    batches_->for_each_sequence(range,
                                [&](int64_t number) { own.push_back(log_probs_->at(number)); });
    if (!own.empty()) values.set(value_names::reference, at::tensor(own, at::kDouble));
    return values;
  }

 private:
  std::shared_ptr<const Batches> batches_;
  std::shared_ptr<const std::vector<double>> log_probs_;
};

class SomeSequences final : public Samples {
 public:
  SomeSequences(std::shared_ptr<const Batches> batches, std::vector<int64_t> numbers)
      : batches_(std::move(batches)), numbers_(std::move(numbers)) {}

  int64_t samples() const override { return std::ssize(numbers_); }
  std::string fingerprint() const override { return {}; }

  int64_t scored_tokens(SampleRange range) const override {
    int64_t scored = 0;
    for (const int64_t number : std::span(numbers_).subspan(range.first, range.count)) {
      scored += batches_->scored_tokens_of(number);
    }
    return scored;
  }

  Values microbatch(SampleRange range) const override {
    return data::pack_samples(range, batches_->decoder(),
                              [&](int64_t place, std::vector<data::Sample>& one) {
                                one.resize(1);
                                batches_->read(numbers_.at(place), one.front());
                              });
  }

 private:
  std::shared_ptr<const Batches> batches_;
  std::vector<int64_t> numbers_;
};

/// All that decides the figures, with the axes that change their rounding.
uint64_t reference_key(const Startup& startup, const Batches& batches) {
  const Topology& topology = startup.topology();
  const Layout& layout = startup.layout();
  RunningDigest key;
  key.add(startup.inputs.source_identity(topology) + startup.model->config_json +
          batches.fingerprint());
  if (topology.model.random_init || topology.data.random)
    key.add(fmt::to_string(topology.train.seed));
  for (const char* name : {"train.precision", "model.quantize", "fp8.recipe", "fp8.format",
                           "fp8.communication", "parallel.sequence_mode", "model.lora.dora"}) {
    key.add(value_text(topology, name));
  }
  key.add(fmt::format("reference {} {} {}", layout.tensor, layout.context,
                      at::Device(layout.devices.front()).is_cpu()));
  return key.value();
}

void open_reference(const Session& session, Startup& startup) {
  Topology& topology = startup.topology();
  TensorSources& sources = startup.setup.assignment.reference_sources;
  if (topology.model.random_init || !sources.empty()) return;
  const std::string folder = session.from_first([&]() -> std::string {
    if (startup.stored.folder.empty()) return startup.model_folder;
    if (startup.inputs.source_has_changed()) {
      topology.refuse(
          "model.source",
          "has changed since the run began, and is its objective's reference; restore it");
    }
    try {
      return fetch_model(topology, Fetch::Everything, session.notify());
    } catch (const InputError& error) {
      throw InputError(fmt::format(
          "{}. It is the objective's reference, and the cache lacks its log-probabilities",
          error.what()));
    }
  });
  session.together([&] { sources = {open_source(topology, folder, *startup.model, {})}; });
}

}  // namespace

Reference::Reference(const Session& session, Startup& startup, std::shared_ptr<const Samples> data,
                     SampleRange needed)
    : batches_(std::static_pointer_cast<const Batches>(std::move(data))),
      log_probs_(std::make_shared<std::vector<double>>()),
      bar_("Scoring with the reference", session.notify()) {
  missing_ = session.from_first([&] {
    file_ = data::cache_path(reference_key(startup, *batches_), "reference");
    read_cache();
    std::vector<int64_t> missing;
    batches_->for_each_sequence(
        needed,
        [&](int64_t number) {
          if (number >= std::ssize(*log_probs_)) log_probs_->resize(number + 1, NAN);
          if (std::isnan((*log_probs_)[number])) missing.push_back(number);
        },
        /*in_any_order=*/true);
    std::ranges::sort(missing);
    missing.erase(std::ranges::unique(missing).begin(), missing.end());
    return missing;
  });
  if (missing_.empty()) return;
  open_reference(session, startup);
  session.notify()(
      fmt::format("Scoring {} with the reference, once", counted(missing_count(), "sequence")));
}

std::shared_ptr<const Samples> Reference::data() const {
  return batches_ ? std::make_shared<const WithReference>(batches_, log_probs_) : nullptr;
}

std::shared_ptr<const Samples> Reference::missing() const {
  return std::make_shared<const SomeSequences>(batches_, missing_);
}

void Reference::note(const Prediction& scored) {
  const double log_prob =
      scored.labels.empty() ? 0 : -scored.loss * static_cast<double>(scored.labels.size());
  if (!std::isfinite(log_prob)) {
    throw RunError(
        R"(the reference's log-probabilities are not finite; check model.source, or use )"
        R"(train.precision = "bf16" or "fp32")");
  }
  (*log_probs_)[missing_.at(scored.index)] = log_prob;
  bar_.show(static_cast<double>(scored.index + 1) / static_cast<double>(missing_count()));
  const auto now = std::chrono::steady_clock::now();
  if (scored.index + 1 < missing_count() && now - written_at_ < std::chrono::minutes(1)) return;
  write_cache();
  written_at_ = now;
}

std::string Reference::figures() const {
  return std::string(data::bytes_of(log_probs_->data(), log_probs_->size()));
}

void Reference::adopt(std::string_view figures) {
  if (!batches_) return;
  log_probs_->resize(figures.size() / sizeof(double));
  if (!log_probs_->empty())
    std::memcpy(log_probs_->data(), figures.data(), log_probs_->size() * sizeof(double));
}

void Reference::read_cache() {
  if (std::error_code absent; exists(file_, absent)) adopt(read_file(file_));
}

void Reference::write_cache() const {
  data::Draft draft(file_);
  draft.append(figures());
  draft.publish();
}

}  // namespace actorpp
