#include "report/tensorboard.hpp"

#include <fmt/format.h>

#include <bit>
#include <chrono>

#include "report/files.hpp"
#include "store/files.hpp"

// The file is TFRecords that hold Event messages. These few fields need no protobuf library.
namespace actorpp::report {
namespace {

static_assert(std::endian::native == std::endian::little);

namespace field {
constexpr int wall_time = 1;  // of an Event
constexpr int step = 2;
constexpr int file_version = 3;
constexpr int summary = 5;
constexpr int session_log = 7;
constexpr int value = 1;  // of a Summary
constexpr int tag = 1;    // of its Value
constexpr int simple_value = 2;
constexpr int status = 1;  // of a SessionLog
}  // namespace field

constexpr int status_start = 1;

template <class Plain>
std::string bytes_of(Plain value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string whole_field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) {
  return varint(number << 3 | 1) + bytes_of(value);
}
std::string bytes_field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}
std::string float_field(int number, float value) {
  return varint(number << 3 | 5) + bytes_of(value);
}

/// `bytes`, then their CRC-32C as TFRecord masks it.
std::string with_checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78U;
  }
  return bytes + bytes_of<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names.
std::filesystem::path new_events_file(const std::filesystem::path& folder) {
  make_folder(folder);
  return folder / fmt::format("events.out.tfevents.{:017.6f}{}", unix_seconds(), events_extension);
}

}  // namespace

TensorBoardLog::TensorBoardLog(const std::filesystem::path& folder)
    : file_(new_events_file(folder), /*appends=*/false) {
  add_record(0, bytes_field(field::file_version, "brain.Event:2"));
}

void TensorBoardLog::append(const Event& event) {
  if (const auto* step = std::get_if<StepEvent>(&event)) {
    // This makes TensorBoard drop what an earlier start logged from this step on.
    if (!std::exchange(stepped_, true)) {
      add_record(step->step,
                 bytes_field(field::session_log, whole_field(field::status, status_start)));
    }
    add_scalars(step->step,
                {{"train/loss", step->loss},
                 {"train/grad_norm", step->grad_norm},
                 {"train/lr", step->lr},
                 {"train/tokens_per_second", static_cast<double>(step->tokens) / step->seconds},
                 {"train/input_tokens_per_second",
                  static_cast<double>(step->input_tokens) / step->seconds}});
    if (step->loss_scale) add_scalars(step->step, {{"train/loss_scale", *step->loss_scale}});
    if (step->balance_loss) add_scalars(step->step, {{"train/balance_loss", *step->balance_loss}});
    for (const auto& [name, value] : step->metrics)
      add_scalars(step->step, {{("train/" + name).c_str(), value}});
  }
  if (const auto* eval = std::get_if<EvalEvent>(&event)) {
    add_scalars(eval->step, {{"eval/loss", eval->loss},
                             {"eval/perplexity", eval->perplexity},
                             {"eval/accuracy", eval->accuracy}});
    for (const auto& [name, value] : eval->metrics)
      add_scalars(eval->step, {{("eval/" + name).c_str(), value}});
  }
}

void TensorBoardLog::add_scalars(int64_t step,
                                 std::initializer_list<std::pair<const char*, double>> scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary +=
        bytes_field(field::value, bytes_field(field::tag, tag) +
                                      float_field(field::simple_value, static_cast<float>(value)));
  }
  add_record(step, bytes_field(field::summary, summary));
}

void TensorBoardLog::add_record(int64_t step, const std::string& content) {
  const std::string event =
      double_field(field::wall_time, unix_seconds()) + whole_field(field::step, step) + content;
  file_.write(with_checksum(bytes_of<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace actorpp::report
