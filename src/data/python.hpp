#pragma once

#include <sys/types.h>

#include <cstdio>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "actorpp/events.hpp"

namespace actorpp::data {

/// A running actorpp_data.py, which describes the requests and replies. Throws InputError if it
/// cannot be started, or ends early.
class Python {
 public:
  using OnPiece = std::function<void(const nlohmann::json& reply)>;

  explicit Python(Notify notify = {});
  Python(const Python&) = delete;
  Python& operator=(const Python&) = delete;
  ~Python();

  /// The request's last reply, which has an "error" if the input was bad. Throws RunError for a
  /// failure that may pass.
  nlohmann::json call(const nlohmann::json& request, const OnPiece& on_piece = {});

  /// The two halves of `call`, between which the script works.
  void ask(const nlohmann::json& request);
  nlohmann::json answer(const OnPiece& on_piece = {});

 private:
  using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

  void send(const std::string& line);
  nlohmann::json receive();
  [[noreturn]] void ended_early();

  Notify notify_;
  std::string interpreter_;
  Stream socket_;
  Stream errors_;
  std::string received_;
  pid_t process_ = -1;
};

}  // namespace actorpp::data
