#include <fmt/format.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <map>
#include <span>

#include "actorpp/commands.hpp"
#include "base/text.hpp"
#include "base/value_names.hpp"
#include "commands/study.hpp"
#include "data/batches.hpp"
#include "data/hub.hpp"

namespace actorpp::commands {
namespace {

/// How many sequences have each length.
struct Lengths {
  std::map<int64_t, int64_t> counts;
  int64_t sequences = 0;
  int64_t tokens = 0;
  int64_t scored = 0;

  int64_t quantile(double share) const {
    int64_t seen = 0;
    for (const auto& [length, count] : counts) {
      seen += count;
      if (static_cast<double>(seen) >= share * static_cast<double>(sequences)) return length;
    }
    return 0;
  }
};

Lengths measure_lengths(const Batches& batches) {
  Lengths lengths;
  batches.for_each_sequence(
      {0, batches.samples() + 1},
      [&](int64_t number) {
        const int64_t length = batches.length(number);
        ++lengths.counts[length];
        ++lengths.sequences;
        lengths.tokens += length;
        lengths.scored += batches.scored_tokens_of(number);
      },
      /*in_any_order=*/true);
  return lengths;
}

std::string length_histogram(const Lengths& lengths) {
  constexpr int64_t most_rows = 10;
  constexpr int64_t bar_width = 40;
  const int64_t least = lengths.counts.begin()->first;
  const int64_t width = (lengths.counts.rbegin()->first - least) / most_rows + 1;
  std::vector<int64_t> bins((lengths.counts.rbegin()->first - least) / width + 1);
  for (const auto& [length, count] : lengths.counts) bins[(length - least) / width] += count;
  const int64_t fullest = std::ranges::max(bins);
  std::string text;
  for (int64_t first = least; const int64_t count : bins) {
    text += fmt::format("{:>10} to {:<7}{:>9} {}\n", first, first + width - 1, count,
                        std::string((count * bar_width + fullest - 1) / fullest, '#'));
    first += width;
  }
  return text;
}

/// Indents the lines, and spells out the characters that would act on a terminal.
std::string printable(const std::string& text) {
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    auto byte = static_cast<unsigned char>(text[at]);
    const bool is_c1 =
        byte == 0xC2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xA0;
    if (is_c1) byte = text[++at];
    if (byte == '\n') {
      shown += "\n    ";
    } else if (is_c1 || (byte < ' ' && byte != '\t') || byte == 0x7F) {
      shown += fmt::format("\\x{:02x}", byte);
    } else {
      shown += text[at];
    }
  }
  return shown;
}

/// Shows sequences as text, or as ids where there is no tokenizer.
class SequencePrinter {
 public:
  SequencePrinter(const Study& study, const Tokenization& tokenization)
      : encoder_decoder_(study.model.encoder_decoder),
        has_tokenizer_(!tokenization.folder.empty()) {
    if (!tokenization.folder.empty() || tokenizes_as_bytes(study.topology))
      codec_.emplace(tokenization);
  }

  /// Runs of tokens, each with its text and whether it is scored.
  Json runs(const data::Sample& sample) const {
    Json all = Json::array();
    if (encoder_decoder_) all.push_back(run(sample.tokens, false));
    const std::vector<int32_t>& tokens = encoder_decoder_ ? sample.labels : sample.tokens;
    // Nothing comes before a decoder's first token to predict it.
    const auto is_scored = [&](size_t at) {
      return sample.labels[at] != value_names::unscored && (at > 0 || encoder_decoder_);
    };
    for (size_t first = 0, end = 0; first < tokens.size(); first = end) {
      while (end < tokens.size() && is_scored(end) == is_scored(first)) ++end;
      if (tokens[first] >= 0)
        all.push_back(run(std::span(tokens).subspan(first, end - first), is_scored(first)));
    }
    return all;
  }

 private:
  Json run(std::span<const int32_t> tokens, bool scored) const {
    const std::vector<int64_t> ids(tokens.begin(), tokens.end());
    const bool is_text = codec_ && (has_tokenizer_ || std::ranges::max(ids) < 256);
    return {{"text", is_text ? codec_->decode(ids, /*with_special_tokens=*/true)
                             : fmt::format(" {} ", fmt::join(ids, " "))},
            {"token_ids", ids},
            {"scored", scored}};
  }

  bool encoder_decoder_;
  bool has_tokenizer_;
  std::optional<TextCodec> codec_;
};

std::string samples_text(const Json& samples, bool pairs) {
  constexpr size_t most_sequences = 4;
  std::string text;
  for (size_t place = 0; place < samples.size(); ++place) {
    const Json& sample = samples[place];
    text += fmt::format("Sample {}\n", place);
    for (size_t index = 0; index < std::min(sample.size(), most_sequences); ++index) {
      text += fmt::format("  {}:\n    ",
                          !pairs ? fmt::format("record {} of {}", index + 1, sample.size())
                          : index % 2 == 0 ? "chosen"
                                           : "rejected");
      for (const Json& run : sample[index]) {
        const std::string shown = printable(run["text"]);
        text += run["scored"].get<bool>() ? "⟦" + shown + "⟧" : shown;
      }
      text += '\n';
    }
    text += '\n';
  }
  return samples.empty() ? text : text + "⟦ and ⟧ mark the scored tokens.\n\n";
}

}  // namespace

void show_data(const DataOptions& options, const Output& output) {
  const Study study(options.topology, output);
  const Topology& topology = study.topology;
  const DataUse use = options.eval ? DataUse::Eval : DataUse::Train;
  if (use == DataUse::Train && topology.data.random) {
    topology.refuse("data.train", R"("random" has no samples to show; name a file)");
  }
  require_data_files(topology, use);
  const Tokenization tokenization{
      save_tokenizer(topology, fetch_tokenizer(topology, study.model_folder, study.notify),
                     study.model.family)
          .folder};
  const Batches batches(topology, use, study.model,
                        prepare_samples(topology, use, study.model, tokenization, study.notify));

  Json samples = Json::array();
  if (options.samples > 0) {
    const SequencePrinter printer(study, tokenization);
    data::Sample sequence;
    for (int64_t place = 0; place < std::min<int64_t>(options.samples, batches.samples());
         ++place) {
      samples.push_back(Json::array());
      for (const int64_t number : batches.sequences_at(place)) {
        batches.read(number, sequence);
        samples.back().push_back(printer.runs(sequence));
      }
    }
  }
  const Lengths lengths = measure_lengths(batches);
  const double used = static_cast<double>(lengths.tokens) /
                      static_cast<double>(batches.samples() * study.model.sample_tokens());
  const data::RecordCounts& counts = batches.counts();
  if (output.json) {
    return print_json(output, {{"samples", batches.samples()},
                               {"records", counts.records},
                               {"cut", counts.cut},
                               {"dropped", counts.dropped},
                               {"unscored", counts.unscored},
                               {"tokens", lengths.tokens},
                               {"scored_tokens", lengths.scored},
                               {"used", used},
                               {"lengths",
                                {{"min", lengths.quantile(0)},
                                 {"median", lengths.quantile(0.5)},
                                 {"p90", lengths.quantile(0.9)},
                                 {"p99", lengths.quantile(0.99)},
                                 {"max", lengths.quantile(1)}}},
                               {"first_samples", samples}});
  }
  const std::string records = batches.describe();
  output.stream
      << samples_text(samples, study.model.sequences > 1)
      << fmt::format("Data:     {}\n",
                     records.empty() ? counted(batches.samples(), "sample") : records)
      << fmt::format(
             "Tokens:   {}, of which {} are scored; they fill {:.1f}% of the samples' room\n",
             lengths.tokens, lengths.scored, 100 * used)
      << fmt::format("Lengths:  min {}, median {}, 90% {}, 99% {}, max {}\n", lengths.quantile(0),
                     lengths.quantile(0.5), lengths.quantile(0.9), lengths.quantile(0.99),
                     lengths.quantile(1))
      << length_histogram(lengths);
}

}  // namespace actorpp::commands
