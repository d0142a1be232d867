#pragma once

#include <string>

#include "common/files.h"

namespace ft::server {

// Throws a Refusal unless `folder` is absent or empty, and can be written.
void CheckOutputDir(const fs::path& folder);

// Puts the files of `result` in `folder` and flushes them. Large files are linked where they can
// be. It throws if the folder holds anything else, and replaces nothing. After a crash it can be
// called again.
void FillOutputDir(const fs::path& result, const fs::path& folder, const std::string& job);

}  // namespace ft::server
