#include <fmt/format.h>

#include <functional>
#include <string_view>

#include "data/cache.hpp"
#include "data/formats.hpp"
#include "data/progress_bar.hpp"

namespace actorpp::data {
namespace {

/// Part of a text's cache key. Raise it when one would convert to other tokens or another layout.
constexpr int text_conversion = 1;

/// Visits the file's bytes without a leading byte order mark, and without the CR of each CRLF.
void for_each_clean_run(const InputFile& file, const std::function<void(std::string_view)>& visit) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  int64_t end = 0;
  file.for_each_block([&](std::string_view block) {
    const bool first = end == 0;
    end += std::ssize(block);
    if (first && block.starts_with(byte_order_mark)) block.remove_prefix(byte_order_mark.size());
    if (block.ends_with('\r') && end < file.size() && file.read<char>(end) == '\n') {
      block.remove_suffix(1);
    }
    for (size_t found = block.find("\r\n"); found != block.npos; found = block.find("\r\n")) {
      visit(block.substr(0, found));
      block.remove_prefix(found + 1);
    }
    visit(block);
  });
}

Part prepare_bytes(const InputFile& file, bool lasts) {
  Contents contents{.token_bytes = 1};
  RunningDigest hash;
  for_each_clean_run(file, [&](std::string_view run) {
    hash.add(run);
    contents.count += std::ssize(run);
  });
  contents.hash = hash.value();
  // A clean file is its own token file.
  if (lasts && contents.count == file.size()) return {file.path(), file.size(), false, contents};

  hash.add(fmt::format("bytes {}", text_conversion));
  return cached_part(hash.value(), [&](Draft& draft) {
    for_each_clean_run(file, [&](std::string_view run) { draft.append(run); });
    return contents;
  });
}

}  // namespace

Part prepare_text(DataFile& file, const SampleRules& rules, Tokenizer& tokenizer,
                  const Notify& notify) {
  const std::string& name = file.origin().name;
  if (file.is_plain()) file.content();  // which checks its start
  if (tokenizer.is_bytes()) {
    tokenizer.require_for(name);
    return remembered_part({name}, fmt::format("bytes {}", text_conversion), notify,
                           [&] { return prepare_bytes(file.content(), file.is_plain()); });
  }
  RunningDigest key;
  key.add(file.digest());
  key.add(fmt::format("text {} {} {}", text_conversion, tokenizer.identity(), rules.vocab_size));
  return cached_part(key.value(), [&](Draft& draft) {
    const InputFile& content = file.content();
    tokenizer.require_for(name);
    notify("Tokenizing " + name);
    ProgressBar bar(std::filesystem::path(name).filename(), notify);
    Contents contents;
    RunningDigest hash;
    tokenizer.encode_text_file(
        content.path(), name, [&](const std::vector<int32_t>& tokens, double done) {
          bar.show(done);
          const std::string_view bytes = bytes_of(tokens.data(), tokens.size());
          draft.append(bytes);
          hash.add(bytes);
          contents.count += std::ssize(tokens);
        });
    contents.hash = hash.value();
    return contents;
  });
}

}  // namespace actorpp::data
