#include "data/tokenization.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <memory>

#include "data/cache.hpp"
#include "data/python.hpp"
#include "store/companions.hpp"
#include "store/folder_names.hpp"
#include "store/run_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* special_tokens_file = "special-tokens.json";

json checked(json reply) {
  if (reply.contains("error")) throw InputError(reply["error"]);
  return reply;
}

json ask_tokenizer(json load, const json& request) {
  data::Python python;
  load["do"] = "load";
  checked(python.call(load));
  return checked(python.call(request));
}

fs::path save_to_cache(const fs::path& folder, const fs::path& chat_template,
                       const std::string& model_type, const std::string& source_type) {
  RunningDigest key;
  key.add(fmt::format("{} {} {}", tokenizer_identity(folder, folder / folder_names::config),
                      model_type, source_type));
  if (!chat_template.empty()) key.add(digest_file(chat_template).xxh3);
  fs::path saved = data::cache_path(key.value(), "tokenizer");
  if (fs::exists(saved / special_tokens_file)) return saved;

  const fs::path staged = private_staging_path(saved);
  const std::shared_ptr<void> tidy(nullptr, [&](void*) { discard_folder(staged); });
  data::write_to_cache([&] {
    make_folder(staged);
    const json special_tokens =
        ask_tokenizer({{"folder", folder.string()}, {"model_type", source_type}},
                      {{"do", "save"},
                       {"source", folder.string()},
                       {"to", staged.string()},
                       {"model_type", model_type},
                       {"chat_template", chat_template.string()}});
    write_companions(read_companions(staged), staged);  // Python has not synced them
    write_file(staged / special_tokens_file, special_tokens.dump());
    std::error_code another_job_was_first;
    fs::rename(staged, saved, another_job_was_first);
  });
  return saved;
}

}  // namespace

std::string local_date() { return fmt::format("{:%F}", fmt::localtime(std::time(nullptr))); }

uint64_t tokenizer_identity(const fs::path& folder, const fs::path& config) {
  RunningDigest hash;
  hash.add("files");
  if (folder.empty()) return hash.value();
  const auto add = [&](const std::string& name, const fs::path& file) {
    if (!fs::exists(file)) return;
    hash.add(name);
    hash.add(digest_file(file).xxh3);
  };
  for (const char* name : tokenizer_files) add(name, folder / name);
  add(folder_names::config, config);
  std::error_code absent;
  std::vector<fs::path> templates(fs::directory_iterator(folder / template_folder, absent), {});
  std::ranges::sort(templates);
  for (const fs::path& file : templates) add(file.filename(), file);
  return hash.value();
}

SavedTokenizer save_tokenizer(const Topology& topology, const fs::path& folder,
                              const std::string& model_type, const std::string& source_type) {
  const fs::path& chat_template = topology.data.chat_template;
  if (folder.empty()) {
    if (chat_template.empty()) return {};
    topology.refuse("data.chat_template", "needs a tokenizer; name one in data.tokenizer");
  }
  try {
    const fs::path saved = save_to_cache(folder, chat_template, model_type, source_type);
    return {saved, "", read_file(saved / special_tokens_file)};
  } catch (const InputError& error) {
    // Files of token ids train with any tokenizer, or none.
    if (chat_template.empty()) return {folder, error.what()};
    topology.refuse("data.chat_template", error.what());
  }
}

TextCodec::TextCodec(const Tokenization& tokenization) {
  if (tokenization.folder.empty()) return;
  python_ = std::make_shared<data::Python>();
  checked(python_->call({{"do", "load"},
                         {"folder", tokenization.folder.string()},
                         {"date", tokenization.template_date}}));
}

std::vector<int64_t> TextCodec::encode(const std::string& text, bool as_message) const {
  if (python_)
    return checked(
        python_->call({{"do", "encode"}, {"text", text}, {"as_message", as_message}}))["tokens"];
  if (as_message) {
    throw InputError("the bytes tokenizer has no chat template, which Runtime::chat needs");
  }
  const auto* first = reinterpret_cast<const unsigned char*>(text.data());
  return {first, first + text.size()};
}

std::string TextCodec::decode(const std::vector<int64_t>& tokens, bool with_special_tokens) const {
  if (python_) {
    return checked(python_->call(
        {{"do", "decode"}, {"tokens", tokens}, {"special", with_special_tokens}}))["text"];
  }
  // A model may emit any byte, and ids beyond them; both become U+FFFD where they are not UTF-8.
  std::string bytes;
  for (const int64_t token : tokens) bytes += static_cast<char>(std::min<int64_t>(token, 0xFF));
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace actorpp
