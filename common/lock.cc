#include "common/lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

namespace ft {

Descriptor WaitForLock(const fs::path& path, unsigned mode) {
  Descriptor lock = OpenFile(path, O_RDWR | O_CREAT, mode);
  while (flock(lock.get(), LOCK_EX) != 0) {
    if (errno != EINTR) ThrowErrno("cannot lock " + path.string());
  }
  return lock;
}

}  // namespace ft
