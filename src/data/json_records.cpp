#include "data/json_records.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <istream>
#include <streambuf>
#include <string_view>
#include <utility>
#include <vector>

#include "actorpp/error.hpp"

namespace actorpp::data {
namespace {

/// The file as the parser reads it, which knows its line and bounds a record's size and depth.
class RecordBuffer : public std::streambuf {
 public:
  RecordBuffer(const InputFile& file, const Origin& origin)
      : file_(file), origin_(origin), block_(1 << 16) {}

  int64_t line() {
    line_ += std::count(counted_, gptr(), '\n');
    counted_ = gptr();
    return line_;
  }

  /// Skips what may stand between two records, and gives the next character. Files that were
  /// joined end to end have a byte order mark at each seam.
  int next_record() {
    constexpr std::string_view between = " \t\r\n,\xEF\xBB\xBF";
    record_line_ = 0;
    int next = sgetc();
    while (next != EOF && between.find(static_cast<char>(next)) != between.npos) next = snextc();
    record_line_ = line();
    record_offset_ = offset_;
    return next;
  }

  bool at_end() const { return at_end_; }
  int64_t position() const { return offset_ - (egptr() - gptr()); }

 private:
  /// The bytes of the block up to where nesting gets too deep. The parser has no limit of its own.
  int64_t within_depth(int64_t bytes) {
    for (int64_t at = 0; at < bytes; ++at) {
      const char next = block_[at];
      if (std::exchange(escaped_, false)) continue;
      if (next == '"') in_string_ = !in_string_;
      escaped_ = in_string_ && next == '\\';
      if (in_string_) continue;
      if (next == ']' || next == '}') --depth_;
      if ((next == '[' || next == '{') && ++depth_ > max_record_depth) return at + 1;
    }
    return bytes;
  }

  int underflow() override {
    if (depth_ > max_record_depth) {
      origin_.refuse(record_line_, fmt::format("the record is nested over {} deep; flatten it",
                                               max_record_depth));
    }
    if (record_line_ > 0 && offset_ - record_offset_ > max_record_bytes) {
      origin_.refuse(record_line_,
                     fmt::format("the record is over {} MB; split it", max_record_bytes >> 20));
    }
    line();
    int64_t bytes = std::min<int64_t>(std::ssize(block_), file_.size() - offset_);
    file_.read(offset_, block_.data(), bytes);
    bytes = within_depth(bytes);
    offset_ += bytes;
    counted_ = block_.data();
    setg(block_.data(), block_.data(), block_.data() + bytes);
    at_end_ = bytes == 0;
    return at_end_ ? EOF : traits_type::to_int_type(block_[0]);
  }

  const InputFile& file_;
  const Origin& origin_;
  std::vector<char> block_;
  char* counted_ = nullptr;
  int64_t offset_ = 0;
  int64_t line_ = 1;
  int64_t record_line_ = 0;
  int64_t record_offset_ = 0;
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool at_end_ = false;
};

/// The parser's reason, without its position within the record or its echo of the input.
std::string reason(const nlohmann::json::exception& error) {
  std::string_view text = error.what();
  const size_t dash = text.find(" - ");
  text.remove_prefix(dash != text.npos ? dash + 3 : text.find("] ") + 2);
  text = text.substr(0, std::min<size_t>(text.find("; last read"), 160));
  // Python writes NaN, and prints None and True.
  if (text == "invalid literal") {
    return "a bare word must be true, false or null; write null for NaN or None, and put text in "
           "double quotes";
  }
  return fmt::format("{}{}", text, text.find("UTF-8") != text.npos ? "; save it as UTF-8" : "");
}

}  // namespace

void for_each_json_record(const InputFile& file, const Origin& origin,
                          const std::function<void(JsonRecord&)>& visit) {
  RecordBuffer buffer(file, origin);
  std::istream stream(&buffer);
  bool in_array = false;
  int64_t line = 1;
  for (int next = buffer.next_record(); next != EOF; next = buffer.next_record()) {
    line = buffer.line();
    if (next == (in_array ? ']' : '[')) {
      in_array = !in_array;
      buffer.sbumpc();
      continue;
    }
    if (next != '{') {
      origin.refuse(line,
                    R"(expected a JSON object in UTF-8, such as {"text": "..."}, one to a line)");
    }
    const int64_t first = buffer.position();
    const auto text = [&] { return file.read_string(first, buffer.position() - first); };
    JsonRecord record{.line = line, .text = text};
    try {
      stream >> record.object;
    } catch (const nlohmann::json::exception& error) {
      if (buffer.at_end()) {
        origin.refuse(line, "the file is cut off inside this record; complete it or remove it");
      }
      const int64_t seen = buffer.line();
      origin.refuse(line, fmt::format("the record is not valid JSON{}: {}",
                                      seen > line + 1 ? fmt::format(" near line {}", seen) : "",
                                      reason(error)));
    }
    record.end_byte = buffer.position();
    visit(record);
  }
  if (in_array) {
    origin.refuse(line, "the file is cut off: its array has no closing ]");
  }
}

}  // namespace actorpp::data
