#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/value_names.hpp"
#include "data/cache.hpp"
#include "data/formats.hpp"
#include "data/json_records.hpp"
#include "data/progress_bar.hpp"
#include "dsl/nearest.hpp"

namespace actorpp::data {
namespace {

constexpr size_t records_per_batch = 256;

bool is_scored(int32_t label) { return label != value_names::unscored; }

/// Writes samples in the layout of data/part.hpp. The index waits in a file of its own, so that
/// memory does not grow with the number of samples.
class SampleWriter {
 public:
  SampleWriter(Draft& draft, const SampleRules& rules)
      : draft_(draft), index_(draft.destination()), rules_(rules) {}

  /// The sequences of one record, which stay or go together.
  void add(std::span<Sample> sequences) {
    const auto limit = static_cast<size_t>(rules_.seq_len);
    const auto any = [&](const auto& test) { return std::ranges::any_of(sequences, test); };
    if (any([](const Sample& each) { return each.tokens.empty() || each.labels.empty(); })) {
      ++contents_.left_out;
      return;
    }
    if (rules_.pairs && !rules_.encoder_decoder) share_prompt(sequences);
    const bool overlong = any([&](const Sample& each) {
      return std::max(each.tokens.size(), each.labels.size()) > limit;
    });
    // As in TRL, a pair whose prompt leaves no room is dropped: it would compare nothing.
    const auto is_all_prompt = [&](const Sample& each) { return prompt_length(each) >= limit; };
    if (overlong && (rules_.drops_overlong || (rules_.pairs && any(is_all_prompt)))) {
      ++dropped;
      return;
    }
    if (overlong) ++contents_.truncated;
    for (Sample& sample : sequences) write(sample);
  }

  Contents finish() {
    contents_.index_offset = draft_.size();
    contents_.hash = hash_.value();
    draft_.append(index_);
    return contents_;
  }

  int64_t dropped = 0;

 private:
  static size_t prompt_length(const Sample& sample) {
    return std::ranges::find_if(sample.labels, is_scored) - sample.labels.begin();
  }

  /// Where a token joins the prompt to one answer, both answers are scored from there on.
  static void share_prompt(std::span<Sample> pair) {
    const size_t shared = std::min(prompt_length(pair[0]), prompt_length(pair[1]));
    for (Sample& sample : pair) {
      for (size_t at = shared, end = prompt_length(sample); at < end; ++at)
        sample.labels[at] = sample.tokens[at];
    }
  }

  void write(Sample& sample) {
    const auto limit = static_cast<size_t>(rules_.seq_len);
    IndexEntry entry{.offset = draft_.size()};
    for (std::vector<int32_t>* values : {&sample.tokens, &sample.labels}) {
      values->resize(std::min(values->size(), limit));
      draft_.append(bytes_of(values->data(), values->size()));
      hash_.add(bytes_of(values->data(), values->size()));
    }
    entry.tokens = std::ssize(sample.tokens);
    entry.labels = std::ssize(sample.labels);
    // Nothing comes before a decoder's first token to predict it.
    entry.scored = std::count_if(sample.labels.begin() + (rules_.encoder_decoder ? 0 : 1),
                                 sample.labels.end(), is_scored);
    index_.append(bytes_of(&entry));
    hash_.add(bytes_of(&entry));
    contents_.unscored += entry.scored == 0 ? 1 : 0;
    ++contents_.count;
  }

  Draft& draft_;
  Draft index_;
  const SampleRules& rules_;
  RunningDigest hash_;
  Contents contents_;
};

Contents convert(DataFile& file, const SampleRules& rules, Tokenizer& tokenizer,
                 const Notify& notify, Draft& draft) {
  const InputFile& content = file.content();
  const Origin& origin = file.origin();
  SampleWriter writer(draft, rules);
  Summary summary;
  const Tokenizer::Receiver receiver{origin, summary, [&](std::vector<Sample> samples) {
                                       const size_t width = rules.pairs ? 2 : 1;
                                       for (size_t first = 0; first < samples.size();
                                            first += width)
                                         writer.add(std::span(samples).subspan(first, width));
                                     }};
  std::vector<Record> batch;
  ProgressBar bar(std::filesystem::path(origin.name).filename(), notify);
  bool tokenizing = false;
  for_each_json_record(content, origin, [&](JsonRecord& record) {
    std::ranges::move(read_record(record, rules, origin), std::back_inserter(batch));
    summary.add(batch.back());
    if (!tokenizing && !tokenizer.is_bytes() &&
        !std::holds_alternative<Sample>(batch.back().content)) {
      tokenizing = true;
      // Tokenizing is far slower than checking, so a bad last line should not wait for it.
      for_each_json_record(content, origin,
                           [&](JsonRecord& later) { read_record(later, rules, origin); });
      tokenizer.require_for(origin.name);
      notify("Tokenizing " + origin.name);
    }
    if (batch.size() < records_per_batch) return;
    tokenizer.encode_records(std::exchange(batch, {}), receiver);
    bar.show(static_cast<double>(record.end_byte) / static_cast<double>(content.size()));
  });
  tokenizer.encode_records(std::move(batch), receiver);
  tokenizer.finish_records(receiver);
  const Contents contents = writer.finish();
  summary.dropped = writer.dropped;
  if (contents.count + summary.dropped == 0) {
    refuse_path(origin.name, "is empty of samples; write one JSON object to a line");
  }
  draft.append(summary.to_text());
  return contents;
}

}  // namespace

Part prepare_records(DataFile& file, const SampleRules& rules, Tokenizer& tokenizer,
                     const Notify& notify, Summary& summary) {
  RunningDigest key;
  key.add(file.digest());
  key.add(fmt::format("records {} {} {} {} {} {}", rules.conversion, tokenizer.identity(),
                      rules.vocab_size, rules.seq_len, rules.encoder_decoder, rules.fields));
  // A run of the first release may depend on the tokens that it cached.
  if (rules.conversion > 1 || rules.drops_overlong) {
    key.add(fmt::format("{} {} {} {}", rules.pairs, rules.drops_overlong, rules.templates_pairs,
                        rules.templates_alpaca));
  }
  Part part = cached_part(
      key.value(), [&](Draft& draft) { return convert(file, rules, tokenizer, notify, draft); });
  const Summary own = Summary::from_text(read_summary(part));
  part.end_of_turn_tokens.assign(own.end_of_turn_tokens.begin(), own.end_of_turn_tokens.end());
  summary.add(own);
  return part;
}

}  // namespace actorpp::data
