#pragma once

#include <sys/types.h>

#include <optional>

#include "common/files.h"

namespace ft {

// Each of these opens or makes `path`, and its lock lasts until the descriptor closes.

// These three take a flock(2), which also keeps out other threads, and Python's filelock.
Descriptor WaitForLock(const fs::path& path, unsigned mode);
Descriptor WaitForSharedLock(const fs::path& path, unsigned mode);
// Empty if anyone holds the lock.
std::optional<Descriptor> TryLock(const fs::path& path, unsigned mode);

// A lock of this process, whose id it writes into the file. Empty if another process holds it.
std::optional<Descriptor> TryProcessLock(const fs::path& path);

// The process that holds such a lock, if any. The holder itself must not ask.
std::optional<pid_t> LockHolder(const fs::path& path);

}  // namespace ft
