#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "common/files.h"

namespace ft::agent {

struct Launch {
  fs::path program;
  fs::path folder;
  // Each a NAME=VALUE.
  std::vector<std::string> environment;
  // Stays open in the process, so that a lock on it lasts until the process is gone.
  int held_descriptor = -1;
};

struct Ending {
  // Such as "was killed by SIGSEGV".
  std::string description;
  // The loader could not run the program, as when a library is missing.
  bool never_ran = false;
};

// A trainer's process, in a process group of its own. The kernel kills it if the thread that
// started it ends, however that happens. The three pipes do not block.
class Process {
 public:
  explicit Process(const Launch& launch);
  Process(const Process&) = delete;
  // Kills it, and waits until it is gone.
  ~Process();

  // Its standard input.
  int commands() const { return commands_.get(); }
  // Its descriptor 3.
  int messages() const { return messages_.get(); }
  // Its standard output and error.
  int output() const { return output_.get(); }

  void Kill() const;

  // Once it has exited, kills what it left behind and says how it ended.
  std::optional<Ending> Reap();

 private:
  // -1 once reaped.
  pid_t pid_ = -1;
  Descriptor commands_;
  Descriptor messages_;
  Descriptor output_;
};

}  // namespace ft::agent
