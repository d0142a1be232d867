#include "common/lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

namespace ft {
namespace {

// Holds no file if the lock is taken and `operation` does not wait.
Descriptor Flock(const fs::path& path, unsigned mode, int operation) {
  Descriptor lock = OpenFile(path, O_RDWR | O_CREAT, mode);
  while (flock(lock.get(), operation) != 0) {
    if (errno == EWOULDBLOCK) return {};
    if (errno != EINTR) ThrowErrno("cannot lock " + path.string());
  }
  return lock;
}

}  // namespace

Descriptor WaitForLock(const fs::path& path, unsigned mode) { return Flock(path, mode, LOCK_EX); }

Descriptor WaitForSharedLock(const fs::path& path, unsigned mode) {
  return Flock(path, mode, LOCK_SH);
}

std::optional<Descriptor> TryLock(const fs::path& path, unsigned mode) {
  Descriptor lock = Flock(path, mode, LOCK_EX | LOCK_NB);
  if (lock.get() < 0) return std::nullopt;
  return lock;
}

std::optional<Descriptor> TryProcessLock(const fs::path& path) {
  Descriptor file = OpenFile(path, O_RDWR | O_CREAT, 0600);
  struct flock lock = {.l_type = F_WRLCK};
  if (fcntl(file.get(), F_SETLK, &lock) != 0) {
    if (errno == EACCES || errno == EAGAIN) return std::nullopt;
    ThrowErrno("cannot lock " + path.string());
  }
  fs::resize_file(path, 0);
  WriteAt(file, std::to_string(getpid()) + "\n", 0, path);
  return file;
}

std::optional<pid_t> LockHolder(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct flock lock = {.l_type = F_WRLCK};
  if (fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return std::nullopt;
  return lock.l_pid;
}

}  // namespace ft
