#include "common/glob.h"

#include <fnmatch.h>

#include <set>

#include "common/errors.h"
#include "common/files.h"

namespace ft {
namespace {

// Adds the files under `folder` that the rest of a pattern matches. "**" spans any folders.
void Expand(const fs::path& folder, fs::path::iterator part, const fs::path::iterator& end,
            std::set<fs::path>& files) {
  if (part == end) {
    if (fs::is_regular_file(folder)) files.insert(folder);
    return;
  }
  if (!fs::is_directory(folder)) return;
  if (fs::exists(folder / *part)) return Expand(folder / *part, std::next(part), end, files);
  if (*part == "**") Expand(folder, std::next(part), end, files);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (fnmatch(part->c_str(), entry.path().filename().c_str(), FNM_PERIOD) != 0) continue;
    const bool descends = *part == "**" && entry.is_directory() && !entry.is_symlink();
    Expand(entry.path(), descends ? part : std::next(part), end, files);
  }
}

}  // namespace

std::vector<fs::path> ExpandGlob(const fs::path& pattern) {
  std::set<fs::path> files;
  Expand("/", std::next(pattern.begin()), pattern.end(), files);
  if (files.empty()) {
    const bool is_glob = pattern.native().find_first_of("*?[") != std::string::npos;
    throw InputError("{}: {}", pattern.string(),
                     is_glob               ? "no file matches"
                     : fs::exists(pattern) ? "not a regular file"
                                           : "no such file or folder");
  }
  return {files.begin(), files.end()};
}

}  // namespace ft
