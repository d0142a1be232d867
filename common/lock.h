#pragma once

#include "common/files.h"

namespace ft {

// Opens or makes `path`, and waits for an exclusive flock(2), which lasts until the descriptor
// closes. It also keeps out other threads, and Python's filelock.
Descriptor WaitForLock(const fs::path& path, unsigned mode);

}  // namespace ft
