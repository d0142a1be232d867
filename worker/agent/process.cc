#include "worker/agent/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "common/errors.h"

namespace ft::agent {
namespace {

// The dynamic loader exits with this too.
constexpr int kCannotRun = 127;

struct Pipe {
  Pipe() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) ThrowErrno("cannot make a pipe");
    read_end = Descriptor(ends[0]);
    write_end = Descriptor(ends[1]);
  }

  Descriptor read_end;
  Descriptor write_end;
};

Descriptor NonBlocking(Descriptor end) {
  fcntl(end.get(), F_SETFL, O_NONBLOCK);
  return end;
}

// Runs between fork and exec in a program with threads, so it makes system calls and nothing else.
// Descriptor i of the trainer is `descriptors[i]`.
[[noreturn]] void BecomeTrainer(pid_t parent, std::array<int, 5> descriptors, const char* folder,
                                char* const* arguments, char* const* environment) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  // Moved out of the way first, since a source may have the number of a target.
  for (int& descriptor : descriptors) {
    descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, descriptors.size());
  }
  for (int i = 0; i < std::ssize(descriptors); ++i) dup2(descriptors[i], i);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  std::signal(SIGPIPE, SIG_DFL);
  if (chdir(folder) == 0) execve(arguments[0], arguments, environment);
  _exit(kCannotRun);
}

}  // namespace

Process::Process(const Launch& launch) {
  std::array<const char*, 3> arguments = {launch.program.c_str(), "--supervised", nullptr};
  std::vector<const char*> environment;
  environment.reserve(launch.environment.size() + 1);
  for (const std::string& variable : launch.environment) environment.push_back(variable.c_str());
  environment.push_back(nullptr);

  Pipe commands;
  Pipe messages;
  Pipe output;
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) ThrowErrno("cannot start " + launch.program.string());
  if (pid_ == 0) {
    BecomeTrainer(parent,
                  {commands.read_end.get(), output.write_end.get(), output.write_end.get(),
                   messages.write_end.get(), launch.held_descriptor},
                  launch.folder.c_str(), const_cast<char* const*>(arguments.data()),
                  const_cast<char* const*>(environment.data()));
  }
  // Both sides set the group, so it exists whichever runs first.
  setpgid(pid_, pid_);
  commands_ = NonBlocking(std::move(commands.write_end));
  messages_ = NonBlocking(std::move(messages.read_end));
  output_ = NonBlocking(std::move(output.read_end));
}

Process::~Process() {
  Kill();
  if (pid_ > 0) waitpid(pid_, nullptr, 0);
}

void Process::Kill() const {
  if (pid_ > 0) kill(-pid_, SIGKILL);
}

std::optional<Ending> Process::Reap() {
  // It stays a zombie while its group is killed, so that the id cannot be another's by then.
  siginfo_t ending{};
  if (waitid(P_PID, pid_, &ending, WEXITED | WNOHANG | WNOWAIT) != 0) ThrowErrno("waitid");
  if (ending.si_pid == 0) return std::nullopt;
  Kill();
  waitpid(std::exchange(pid_, -1), nullptr, 0);
  if (ending.si_code == CLD_EXITED) {
    return Ending{.description = fmt::format("exited with status {}", ending.si_status),
                  .never_ran = ending.si_status == kCannotRun};
  }
  const char* name = sigabbrev_np(ending.si_status);
  return Ending{
      fmt::format("was killed by SIG{}{}", name == nullptr ? "RT" : name,
                  ending.si_status == SIGKILL ? ", perhaps for lack of host memory" : "")};
}

}  // namespace ft::agent
