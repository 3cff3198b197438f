#include "data/python.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "actorpp/error.hpp"
#include "site/site.hpp"

namespace actorpp::data {
namespace {

namespace fs = std::filesystem;

std::string find_script() {
  std::string script = site::data_script();
  if (!fs::exists(script)) {
    throw InputError(
        fmt::format("{} is missing; install actorpp, put actorpp_data.py beside the program, or "
                    "name it in ACTORPP_DATA_SCRIPT",
                    script));
  }
  return script;
}

/// Without the MPI launcher's variables, with which the child would try to join the job as a rank.
std::vector<char*> environment_without_launcher() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("PMI") && !text.starts_with("OMPI_")) kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

}  // namespace

Python::Python(Notify notify)
    : notify_(std::move(notify)),
      interpreter_(site::python()),
      socket_(nullptr, std::fclose),
      errors_(std::tmpfile(), std::fclose) {
  std::string script = find_script();
  // A socket, because writing to a pipe whose reader has died raises SIGPIPE.
  std::array<int, 2> ends{};
  if (!errors_ || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start Python");
  }
  socket_.reset(fdopen(ends[0], "r+"));

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(errors_.get()), STDERR_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
  const std::array<char*, 3> arguments = {interpreter_.data(), script.data(), nullptr};
  const int error = posix_spawnp(&process_, arguments[0], &actions, nullptr, arguments.data(),
                                 environment_without_launcher().data());
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) {
    throw InputError(fmt::format(
        "cannot start {}: {}; tokenizers and the hub need a Python with transformers and "
        "jinja2, so name one in ACTORPP_PYTHON",
        interpreter_, std::generic_category().message(error)));
  }
}

Python::~Python() {
  kill(process_, SIGKILL);
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

nlohmann::json Python::call(const nlohmann::json& request, const OnPiece& on_piece) {
  ask(request);
  return answer(on_piece);
}

void Python::ask(const nlohmann::json& request) {
  try {
    send(request.dump() + "\n");
  } catch (const nlohmann::json::type_error&) {
    throw InputError("a prompt or a file's name is not UTF-8; write it in UTF-8");
  }
}

nlohmann::json Python::answer(const OnPiece& on_piece) {
  while (true) {
    nlohmann::json reply = receive();
    if (reply.contains("note")) {
      if (notify_) notify_(reply["note"]);
    } else if (reply.contains("piece")) {
      on_piece(reply);
    } else if (reply.contains("failure")) {
      throw RunError(reply["failure"]);
    } else {
      return reply;
    }
  }
}

void Python::send(const std::string& line) {
  for (std::string_view left = line; !left.empty();) {
    const ssize_t sent = ::send(fileno(socket_.get()), left.data(), left.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) ended_early();
    if (sent > 0) left.remove_prefix(sent);
  }
}

nlohmann::json Python::receive() {
  size_t end = received_.find('\n');
  while (end == std::string::npos) {
    std::array<char, 65536> block;
    const ssize_t got = recv(fileno(socket_.get()), block.data(), block.size(), 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) ended_early();
    received_.append(block.data(), got);
    end = received_.find('\n', received_.size() - got);
  }
  auto reply = nlohmann::json::parse(std::string_view(received_).substr(0, end), nullptr, false);
  received_.erase(0, end + 1);
  if (!reply.is_object()) ended_early();
  return reply;
}

void Python::ended_early() {
  // A traceback's last line names the cause.
  std::string cause = "no reason given\n";
  std::fseek(errors_.get(), 0, SEEK_SET);
  for (std::array<char, 1024> line; std::fgets(line.data(), line.size(), errors_.get());) {
    if (line[0] != '\n') cause = line.data();
  }
  if (cause.ends_with('\n')) cause.pop_back();
  throw InputError(
      fmt::format("{0} ended early ({1}); for tokenizers and the hub, run `{0} -m pip install "
                  "transformers jinja2`, or name a Python that has them in ACTORPP_PYTHON",
                  interpreter_, cause));
}

}  // namespace actorpp::data
