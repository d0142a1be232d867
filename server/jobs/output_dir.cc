#include "server/jobs/output_dir.h"

#include <unistd.h>

#include <set>

#include "common/mapped_file.h"
#include "server/jobs/refusal.h"
#include "server/jobs/storage.h"

namespace ft::server {
namespace {

// Smaller files are copied: people edit configs in place, which must not change the stored result.
constexpr uintmax_t kSmallestLinkedFile = 32 << 20;

bool SameFile(const fs::path& a, const fs::path& b) {
  return fs::is_regular_file(a) && fs::is_regular_file(b) &&
         (fs::equivalent(a, b) || MappedFile(a).bytes() == MappedFile(b).bytes());
}

void PutFile(const fs::path& from, const fs::path& to) {
  if (fs::file_size(from) < kSmallestLinkedFile) {
    fs::copy_file(from, to);
  } else {
    LinkOrCopy(from, to);
  }
  Sync(to);
}

// The files of the result that an interrupted call has already put in `folder`.
std::set<fs::path> FilesInPlace(const fs::path& result, const fs::path& folder) {
  std::set<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path name = entry.path().lexically_relative(folder);
    if (entry.is_directory() && fs::is_directory(result / name)) continue;
    if (!SameFile(entry.path(), result / name)) throw InputError("it is no longer empty");
    files.insert(name);
  }
  return files;
}

}  // namespace

void CheckOutputDir(const fs::path& folder) {
  const auto refuse = [&](const std::string& reason) {
    throw Refusal(grpc::FAILED_PRECONDITION, "output_dir {} {}", folder.string(), reason);
  };
  std::error_code error;
  fs::path existing = folder;
  while (!fs::exists(fs::symlink_status(existing, error))) existing = existing.parent_path();
  if (!fs::is_directory(existing, error)) {
    refuse(existing == folder
               ? "is not a folder"
               : fmt::format("lies in {}, which is not a folder", existing.string()));
  }
  if (access(existing.c_str(), W_OK | X_OK) != 0) refuse("cannot be written");
  if (existing == folder && !fs::is_empty(folder, error)) {
    refuse("is not empty; name another folder, or move this one away");
  }
}

void FillOutputDir(const fs::path& result, const fs::path& folder, const std::string& job) {
  // Staging inside the folder works even if it is a mount point or some shell's current folder.
  const fs::path staging = folder / fmt::format(".{}.partial", job);
  fs::create_directories(folder);
  fs::remove_all(staging);
  const std::set<fs::path> in_place = FilesInPlace(result, folder);
  std::vector<fs::path> missing = FilesUnder(result);
  std::erase_if(missing, [&](const fs::path& file) { return in_place.contains(file); });
  try {
    for (const fs::path& file : missing) {
      fs::create_directories((staging / file).parent_path());
      PutFile(result / file, staging / file);
    }
    for (const fs::path& file : missing) {
      if (fs::exists(folder / file)) throw InputError("it is no longer empty");
      fs::create_directories((folder / file).parent_path());
      fs::rename(staging / file, folder / file);
    }
  } catch (...) {
    fs::remove_all(staging);
    throw;
  }
  fs::remove_all(staging);
  SyncFolders(folder);
}

}  // namespace ft::server
