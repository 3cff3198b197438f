#include "cli/mpi_job.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <system_error>

#include "actorpp/error.hpp"

namespace actorpp::cli {
namespace {

namespace fs = std::filesystem;

struct Process {
  pid_t id = 0;
  char state = 0;
};

/// What is there at the moment: under /proc, entries vanish while they are read.
std::vector<fs::path> list(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone), end; entry != end; entry.increment(gone)) {
    paths.push_back(entry->path());
  }
  return paths;
}

std::string text_of(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

/// This process's descendants, parents first, without those under `spared`.
std::vector<Process> descendants(const std::set<pid_t>& spared) {
  std::multimap<pid_t, Process> by_parent;
  for (const fs::path& folder : list("/proc")) {
    Process process{.id = static_cast<pid_t>(std::strtol(folder.filename().c_str(), nullptr, 10))};
    if (process.id == 0 || spared.contains(process.id)) continue;
    const std::string stat = text_of(folder / "stat");  // "ID (NAME) STATE PARENT ..."
    pid_t parent = 0;
    if (std::istringstream(stat.substr(stat.rfind(')') + 1)) >> process.state >> parent) {
      by_parent.emplace(parent, process);
    }
  }
  std::vector<Process> found = {{.id = getpid()}};
  for (size_t next = 0; next < found.size(); ++next) {
    while (auto child = by_parent.extract(found[next].id)) found.push_back(child.mapped());
  }
  found.erase(found.begin());
  return found;
}

/// Each live job's mpirun, and the children that this process started with, such as a shell's
/// `tee`.
std::set<pid_t>& known_children() {
  static std::set<pid_t> children = [] {
    std::set<pid_t> inherited;
    for (const Process& process : descendants({})) inherited.insert(process.id);
    return inherited;
  }();
  return children;
}

/// Runs in the forked child, and returns only the reason for a failure.
int become(const std::vector<char*>& arguments, int input, bool silent) {
  // In a group of its own, a terminal's Ctrl-C reaches the job once, through the launcher.
  setpgid(0, 0);
  // If the launcher is killed, the job saves and ends.
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  // Reading the terminal from outside its group would stop mpirun.
  const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  dup2(input >= 0 ? input : nothing, STDIN_FILENO);
  for (const int output : {STDOUT_FILENO, STDERR_FILENO}) {
    if (silent) dup2(nothing, output);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvp(arguments[0], arguments.data());
  return errno;
}

}  // namespace

MpiJob::MpiJob(std::vector<std::string> command, Kind kind) {
  // Ranks start sessions of their own. This way they stay our descendants when mpirun dies.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::set<pid_t>& known = known_children();

  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::array<int, 2> failure{};  // a pipe that a successful exec closes
  // A socket, since writing to a pipe whose reader has died raises SIGPIPE.
  std::array<int, 2> input = {-1, -1};
  // A probe's stays open: MPICH's mpirun can die passing its end on to ranks that have exited.
  const bool keeps_input = kind == Kind::Spare || kind == Kind::Probe;
  const bool has_input =
      !keeps_input || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, input.data()) == 0;
  mpirun_ = has_input && pipe2(failure.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (mpirun_ < 0)
    throw RunError("cannot start a process: " + std::generic_category().message(errno));
  int reason = 0;
  if (mpirun_ == 0) {
    reason = become(arguments, input[0], kind == Kind::Probe);
    _exit(::write(failure[1], &reason, sizeof reason) < 0 ? 126 : 127);
  }
  close(failure[1]);
  if (keeps_input) close(input[0]);
  input_ = input[1];
  const bool failed = read(failure[0], &reason, sizeof reason) > 0;
  close(failure[0]);
  if (failed) {
    waitpid(mpirun_, nullptr, 0);
    throw InputError(
        fmt::format("cannot run {}: {}. Put the MPI that actorpp was built with on PATH",
                    command[0], std::generic_category().message(reason)));
  }
  known.insert(mpirun_);
}

std::set<pid_t> MpiJob::others() const {
  std::set<pid_t> roots = known_children();
  roots.erase(mpirun_);
  return roots;
}

MpiJob::~MpiJob() {
  known_children().erase(mpirun_);
  for (bool any = true; any;) {
    const std::vector<Process> left = descendants(others());
    any = false;
    for (const Process& process : left) any |= kill(process.id, SIGKILL) == 0;
    // Parents first: by its turn, each has become our own child.
    for (const Process& process : left) {
      if (kill(process.id, 0) == 0) waitpid(process.id, nullptr, 0);
    }
  }
  if (input_ >= 0) close(input_);
}

void MpiJob::release() const { ::send(input_, "\n", 1, MSG_NOSIGNAL); }

std::optional<int> MpiJob::exit_status() {
  int status = 0;
  if (!exit_status_ && waitpid(mpirun_, &status, WNOHANG) == mpirun_) {
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_status_;
}

void MpiJob::pass_on(int signal) const {
  if (!exit_status_) kill(mpirun_, signal);
}

std::optional<pid_t> MpiJob::stopped_process() const {
  for (const Process& process : descendants(others())) {
    if (process.state == 'T') return process.id;
  }
  return std::nullopt;
}

}  // namespace actorpp::cli
