#pragma once

#include <filesystem>
#include <vector>

namespace ft {

// The regular files that an absolute path or shell pattern names, sorted. "**" spans any folders,
// and a name that exists as typed is no pattern. Throws an InputError if there are none.
std::vector<std::filesystem::path> ExpandGlob(const std::filesystem::path& pattern);

}  // namespace ft
