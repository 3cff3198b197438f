#include "data/tokenizer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "actorpp/error.hpp"
#include "base/value_names.hpp"
#include "cost/hardware.hpp"
#include "data/hub.hpp"
#include "data/json_records.hpp"
#include "store/companions.hpp"
#include "store/files.hpp"
#include "store/folder_names.hpp"

namespace actorpp::data {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t byte_tokens = 256;
/// Starting a Python takes about as long as this many batches, and some hundred megabytes.
constexpr int64_t batches_for_one_python = 16;
constexpr int64_t python_bytes = 1 << 30;

std::vector<int32_t> bytes_of_field(const json& texts, const char* field) {
  const std::string text = texts.value(field, "");
  const auto* first = reinterpret_cast<const unsigned char*>(text.data());
  return {first, first + text.size()};
}

}  // namespace

Tokenizer::Tokenizer(const Topology& topology, const SampleRules& rules, Tokenization tokenization,
                     Notify notify)
    : topology_(topology),
      rules_(rules),
      tokenization_(std::move(tokenization)),
      notify_(std::move(notify)) {}

bool Tokenizer::is_bytes() const { return tokenizes_as_bytes(topology_); }

uint64_t Tokenizer::identity() {
  if (identity_) return *identity_;
  RunningDigest hash;
  if (is_bytes()) {
    hash.add("bytes");
    return identity_.emplace(hash.value());
  }
  if (rules_.conversion == 1 && tokenization_.first_identity != 0) {
    return identity_.emplace(tokenization_.first_identity);
  }
  const fs::path& folder = tokenization_.folder;
  hash.add(fmt::to_string(tokenizer_identity(folder, folder / folder_names::config)));
  for (const auto& [name, content] : read_companions(folder)) {
    if (content.find("strftime_now") != std::string::npos) hash.add(tokenization_.template_date);
  }
  return identity_.emplace(hash.value());
}

/// Returns the size of the vocabulary.
int64_t Tokenizer::start_pythons(size_t count) {
  const size_t before = pythons_.size();
  while (pythons_.size() < count) {
    pythons_.emplace_back(std::make_unique<Python>(notify_))
        ->ask({{"do", "load"},
               {"folder", tokenization_.folder.string()},
               {"date", tokenization_.template_date},
               {"threads", before == 0}});
  }
  int64_t size = 0;
  for (size_t index = before; index < count; ++index) {
    const json reply = pythons_[index]->answer();
    if (reply.contains("error")) topology_.refuse("data.tokenizer", reply["error"]);
    size = reply["size"];
    idle_.push_back(pythons_[index].get());
  }
  return size;
}

void Tokenizer::require_for(const std::string& file) {
  if (!pythons_.empty()) return;
  const fs::path& folder = tokenization_.folder;
  int64_t size = byte_tokens;
  if (!is_bytes()) {
    if (folder.empty()) {
      topology_.refuse(
          "data.tokenizer",
          fmt::format(R"({} holds text, but {} has no tokenizer; set this to "bytes", )"
                      "or to a tokenizer's folder or hub name",
                      file, topology_.model.source));
    }
    size = start_pythons(1);
  }
  if (size > rules_.vocab_size) {
    topology_.refuse(
        "data.tokenizer",
        fmt::format(
            "the tokenizer for {0} has {1} tokens, more than the model's vocabulary of {2}; "
            "use the model's own tokenizer, or set model.config.vocab_size = {1}, which "
            "grows pretrained embeddings as resize_token_embeddings does",
            file, size, rules_.vocab_size));
  }
}

Sample Tokenizer::encode_bytes(const Record& record, const Origin& origin) const {
  const json& texts = std::get<json>(record.content);
  if (texts.contains("messages")) {
    origin.refuse(record.line,
                  "messages need a chat template, and the bytes tokenizer has none; set "
                  "data.tokenizer to a chat model's");
  }
  Sample sample{bytes_of_field(texts, "prompt"),
                bytes_of_field(texts, texts.contains("text") ? "text" : "completion")};
  if (!rules_.encoder_decoder) {
    const size_t prompt = sample.tokens.size();
    sample.tokens.insert(sample.tokens.end(), sample.labels.begin(), sample.labels.end());
    sample.labels.insert(sample.labels.begin(), prompt, value_names::unscored);
  }
  return sample;
}

void Tokenizer::encode_records(std::vector<Record> records, const Receiver& receiver) {
  // One token past seq_len is enough to tell that a sample was cut.
  json request = {{"do", "records"},
                  {"conversion", rules_.conversion},
                  {"encoder_decoder", rules_.encoder_decoder},
                  {"keep", rules_.seq_len + 1}};
  for (Record& record : records) {
    if (!std::holds_alternative<json>(record.content)) continue;
    require_for(receiver.origin.name);
    if (is_bytes()) {
      record.content = encode_bytes(record, receiver.origin);
    } else {
      request["records"].push_back(std::move(std::get<json>(record.content)));
    }
  }
  if (!request.contains("records")) {
    under_way_.push_back({std::move(records)});
    return finish_records(receiver);
  }
  if (++batches_ == batches_for_one_python) {
    start_pythons(std::min<int64_t>(node_cores(), host_memory_bytes() / python_bytes));
  }
  while (idle_.empty()) finish_oldest(receiver);
  idle_.back()->ask(request);
  under_way_.push_back({std::move(records), idle_.back()});
  idle_.pop_back();
}

void Tokenizer::finish_records(const Receiver& receiver) {
  while (!under_way_.empty()) finish_oldest(receiver);
}

void Tokenizer::finish_oldest(const Receiver& receiver) {
  auto [records, python] = std::move(under_way_.front());
  under_way_.pop_front();
  if (python != nullptr) {
    std::vector<Record*> texts;
    for (Record& record : records) {
      if (std::holds_alternative<json>(record.content)) texts.push_back(&record);
    }
    const json reply = python->answer();
    idle_.push_back(python);
    if (reply.contains("error"))
      receiver.origin.refuse(texts.at(reply.value("record", 0))->line, reply["error"]);
    receiver.summary.add(
        Summary{.remarks = reply["remarks"], .end_of_turn_tokens = reply["end_of_turn_tokens"]});
    for (size_t index = 0; index < texts.size(); ++index) {
      const json& sample = reply["samples"].at(index);
      texts[index]->content = Sample{sample[0], sample[1]};
    }
  }
  std::vector<Sample> samples;
  samples.reserve(records.size());
  for (Record& record : records) samples.push_back(std::move(std::get<Sample>(record.content)));
  receiver.take(std::move(samples));
}

void Tokenizer::encode_text_file(
    const fs::path& file, const std::string& name,
    const std::function<void(const std::vector<int32_t>&, double)>& on_piece) {
  require_for(name);
  const json reply =
      pythons_.front()->call({{"do", "text_file"}, {"file", file.string()}, {"name", name}},
                             [&](const json& each) { on_piece(each["piece"], each["done"]); });
  if (reply.contains("error")) throw InputError(reply["error"]);
}

}  // namespace actorpp::data
