#include <fmt/format.h>

#include <algorithm>

#include "data/batches.hpp"
#include "data/cache.hpp"
#include "data/formats.hpp"
#include "data/hub.hpp"
#include "store/companions.hpp"

namespace actorpp {
namespace data {
namespace {

SampleRules rules_of(const Topology& topology, const ModelSpec& model,
                     const Tokenization& tokenization) {
  const Topology::Data& data = topology.data;
  const bool asked = data.apply_chat_template.value_or(false);
  if (asked && model.encoder_decoder) {
    topology.refuse("data.apply_chat_template", "T5 takes no conversations; remove this key");
  }
  const auto has_template = [&] {
    return !model.encoder_decoder && has_chat_template(read_companions(tokenization.folder));
  };
  return {.seq_len = data.seq_len,
          .vocab_size = model.vocab_size,
          .encoder_decoder = model.encoder_decoder,
          .fields = data.fields,
          .conversion = tokenization.conversion,
          .pairs = model.sequences == 2,
          .drops_overlong = data.overlong == Topology::Data::Overlong::Drop,
          .templates_pairs = asked,
          .templates_alpaca = data.apply_chat_template ? asked : has_template()};
}

/// Checks and converts the entries of one key.
class Preparation {
 public:
  Preparation(const Topology& topology, SampleRules rules, const Tokenization& tokenization,
              const Notify& notify)
      : rules_(std::move(rules)),
        notify_(notify),
        tokenizer_(topology, rules_, tokenization, notify) {}

  /// Adds a part for each of the entry's inputs.
  void add(const Entry& entry, std::vector<Part>& parts, RecordCounts& counts) {
    Summary summary;
    RecordCounts own;
    int64_t empty = 0;
    for (const Input& input : entry.inputs) {
      const Contents& contents = parts.emplace_back(prepare(input, summary)).contents;
      if (input.is_stream()) continue;
      own.records += contents.count / (rules_.pairs ? 2 : 1);
      own.cut += contents.truncated;
      own.unscored += contents.unscored;
      empty += contents.left_out;
    }
    own.dropped = summary.dropped;
    tell(entry.path, summary, own, empty);
    for (const auto count : {&RecordCounts::records, &RecordCounts::cut, &RecordCounts::dropped,
                             &RecordCounts::unscored}) {
      counts.*count += own.*count;
    }
  }

 private:
  Part prepare(const Input& input, Summary& summary) {
    const bool is_stream = input.is_stream();
    if (is_stream && rules_.encoder_decoder) {
      refuse_path(input.path, R"(T5 takes only pairs; use a .jsonl file of "prompt" and )"
                              R"("completion", or of "input_ids" and "labels")");
    }
    if (is_stream && rules_.pairs) {
      refuse_path(input.path, R"(train.objective = "dpo" takes records of "prompt", "chosen" and )"
                              R"("rejected"; use a .jsonl or .parquet file of those)");
    }
    if (input.format == Format::Megatron) {
      const auto prefix = std::filesystem::path(input.path).replace_extension();
      return remembered_part(
          {megatron_file(prefix, ".bin", ".BIN"), megatron_file(prefix, ".idx", ".IDX")},
          fmt::format("megatron {}", rules_.vocab_size), notify_,
          [&] { return prepare_megatron(prefix, rules_.vocab_size); });
    }
    DataFile file(input, reader_, notify_);
    if (is_stream) return prepare_text(file, rules_, tokenizer_, notify_);
    return prepare_records(file, rules_, tokenizer_, notify_, summary);
  }

  void tell(const std::string& name, const Summary& summary, const RecordCounts& counts,
            int64_t empty) const {
    for (const std::string& note : summary.notes()) notify_(fmt::format("{}: {}", name, note));
    const auto count = [&](int64_t some, int64_t total, const std::string& what) {
      if (some > 0) notify_(fmt::format("{}: {} of {} {}", name, some, total, what));
    };
    const int64_t all = counts.records + counts.dropped + empty;
    const std::string longer = fmt::format("are longer than data.seq_len = {}", rules_.seq_len);
    count(empty, all, "records are empty, and left out");
    count(counts.dropped, all, fmt::format("records {}, and dropped", longer));
    count(counts.cut, counts.records, fmt::format("samples {}, and cut at the right", longer));
    count(counts.unscored, counts.records, "samples have no scored token");
    if (counts.dropped > 0 && counts.records == 0) {
      refuse_path(name, "all of its records {}; raise that", longer);
    }
  }

  SampleRules rules_;
  Notify notify_;
  Tokenizer tokenizer_;
  std::unique_ptr<Python> reader_;
};

/// `inputs` are those of the parts.
void require_windows(const std::vector<Part>& parts, const std::vector<Input>& inputs,
                     int64_t seq_len) {
  for (const Section& section : sections_of(parts, seq_len)) {
    if (section.samples > 0 || !inputs[section.first_part].is_stream()) continue;
    const bool several = section.end_part - section.first_part > 1;
    refuse_path(
        inputs[section.first_part].path,
        "has {} tokens{}, fewer than one window of data.seq_len = {}; lower that, or add text",
        section.tokens, several ? " with the files that follow it" : "", seq_len);
  }
}

void require_scored(const Topology& topology, const Prepared& prepared) {
  const int64_t seq_len = topology.data.seq_len;
  const auto scores = [&](const Part& part) {
    const Contents& contents = part.contents;
    return contents.is_stream() ? seq_len > 1 : contents.unscored < contents.count;
  };
  for (const PreparedSource& source : prepared.sources) {
    if (std::ranges::any_of(source.parts, scores)) return;
  }
  topology.refuse("data.train",
                  fmt::format("no sample has a scored token within data.seq_len = {}, so nothing "
                              "would be learnt; raise that, or check the labels",
                              seq_len));
}

}  // namespace
}  // namespace data

bool has_data(const Topology::Data& data, DataUse use) {
  return use == DataUse::Train ? data.random || !data.train.empty()
                               : !data.eval.empty() || data.eval_fraction > 0;
}

void require_data_files(const Topology& topology, DataUse use) {
  data::find_entries(topology, use, [](const std::string&) {});
}

std::string prepare_data(const Topology& topology, DataUse use, const ModelSpec& model,
                         const std::filesystem::path& model_folder, const Notify& notify) {
  if (use == DataUse::Train && topology.data.random) return data::to_text(data::Prepared());
  const std::filesystem::path source = fetch_tokenizer(topology, model_folder, notify);
  return prepare_samples(topology, use, model,
                         {.folder = save_tokenizer(topology, source, model.family).folder}, notify);
}

std::vector<int64_t> end_of_turn_tokens(const std::string& prepared) {
  std::vector<int64_t> tokens;
  for (const data::PreparedSource& source : data::prepared_from_text(prepared).sources) {
    for (const data::Part& part : source.parts) {
      tokens.insert(tokens.end(), part.end_of_turn_tokens.begin(), part.end_of_turn_tokens.end());
    }
  }
  return tokens;
}

std::string prepare_samples(const Topology& topology, DataUse use, const ModelSpec& model,
                            const Tokenization& tokenization, const Notify& notify) {
  data::Prepared prepared;
  if (use == DataUse::Train && topology.data.random) return data::to_text(prepared);
  // What is held out comes from the training's files, of which the user has heard.
  const bool held_out = use == DataUse::Eval && topology.data.eval_fraction > 0;
  const Notify tell = notify && !held_out ? notify : [](const std::string&) {};
  const std::vector<data::Entry> entries = data::find_entries(topology, use, tell);
  data::Preparation preparation(topology, data::rules_of(topology, model, tokenization),
                                tokenization, tell);
  for (auto entry = entries.begin(); entry != entries.end();) {
    data::PreparedSource& source =
        prepared.sources.emplace_back(data::PreparedSource{.weight = entry->weight});
    std::vector<data::Input> inputs;
    for (const auto end = source.weight > 0 ? entry + 1 : entries.end(); entry != end; ++entry) {
      preparation.add(*entry, source.parts, prepared.counts);
      inputs.insert(inputs.end(), entry->inputs.begin(), entry->inputs.end());
    }
    data::require_windows(source.parts, inputs, topology.data.seq_len);
    const data::SampleSource samples(source, topology.data, use, model.sequences);
    if (samples.records() == 0) {
      topology.refuse("data.eval_fraction",
                      fmt::format("{} has only one sample, so none can be held out; "
                                  "give data.eval",
                                  inputs.front().path.string()));
    }
    if (topology.data.pack && use == DataUse::Train)
      source.packs = samples.pack(topology.data.seq_len);
  }
  if (use == DataUse::Train) data::require_scored(topology, prepared);
  return data::to_text(prepared);
}

}  // namespace actorpp
