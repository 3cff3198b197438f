#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "data/tokenization.hpp"
#include "runtime/stored_run.hpp"
#include "spec/model_spec.hpp"
#include "store/model_export.hpp"

namespace actorpp {

/// The tokenizer and the generation config of a run, which are those that it started with. Only
/// the first rank has them.
class RunInputs {
 public:
  RunInputs() = default;
  /// `model_folder` is model.source's, if it was fetched. With `reread`, a tokenizer whose folder
  /// is still there is taken from it again. Throws InputError.
  RunInputs(const Topology& topology, const ModelSpec& model,
            const std::filesystem::path& model_folder, const StoredRun& stored, bool reread,
            const Notify& notify);

  /// Makes generation end at these too.
  void add_stop_tokens(const std::vector<int64_t>& tokens);
  const std::vector<int64_t>& stop_tokens() const { return stop_tokens_; }
  bool has_chat_template() const { return actorpp::has_chat_template(companions_); }
  /// Throws InputError if output.dtype is the source's, and that is not known.
  ExportSources export_sources(const Topology& topology, const ModelSpec& model) const;

  /// Changes with the weights that model.source had when the run began.
  std::string source_identity(const Topology& topology) const;
  bool source_has_changed() const { return source_has_changed_; }

  Tokenization tokenization;
  std::string asked_revision = "main";
  std::string tokenizer_problem;  // why exports get its files as they are

 private:
  void align_with_tokenizer(const Topology& topology, const ModelSpec& model,
                            const std::string& special_tokens_json);

  Companions companions_;
  std::vector<int64_t> stop_tokens_;
  std::map<std::string, int64_t> other_tokens_;  // for the generation config, by its keys
  bool own_base_ = false;
  uint64_t base_identity_ = 0;
  std::string base_digest_;
  bool source_has_changed_ = false;
  std::string source_dtype_;
};

}  // namespace actorpp
