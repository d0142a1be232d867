#pragma once

#include <algorithm>
#include <filesystem>

namespace ft {

// Whether `path` is `folder` or lies under it, by their spelling alone.
inline bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace ft
