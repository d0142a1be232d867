#include "server/jobs/uploads.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sha256.h"
#include "common/text.h"
#include "server/jobs/refusal.h"

namespace ft::server {
namespace {

void ForEachUpload(const Storage& storage,
                   const std::function<void(const std::string& user, const fs::path&)>& visit) {
  for (const fs::directory_entry& entry : fs::directory_iterator(storage.users())) {
    const std::string user = entry.path().filename();
    std::error_code absent;
    for (const fs::directory_entry& file : fs::directory_iterator(storage.Uploads(user), absent)) {
      visit(user, file.path());
    }
  }
}

void ReceiveFile(const fs::path& path, const std::string& sha256, int64_t size,
                 const std::function<std::string()>& next) {
  const Descriptor file = OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC);
  Sha256 hash;
  int64_t received = 0;
  for (std::string part = next(); !part.empty(); part = next()) {
    if (received + std::ssize(part) > size) {
      throw Refusal(grpc::INVALID_ARGUMENT, "the upload is longer than its stated {} bytes", size);
    }
    WriteAt(file, part, received, path);
    hash.Update(part);
    received += std::ssize(part);
  }
  if (received != size || hash.Finish() != sha256) {
    throw Refusal(grpc::INVALID_ARGUMENT,
                  "the upload does not match its hash; did the file change while it was read?");
  }
  Sync(path);
}

}  // namespace

Uploads::Uploads(const Storage& storage, int64_t quota_bytes)
    : storage_(storage), quota_bytes_(quota_bytes) {
  ForEachUpload(storage_, [&](const std::string& user, const fs::path& path) {
    if (path.extension() == ".partial") {
      fs::remove(path);
    } else {
      used_bytes_[user] += fs::file_size(path);
    }
  });
}

fs::path Uploads::PathOf(const std::string& user, const std::string& sha256) const {
  if (sha256.size() != 64 || sha256.find_first_not_of("0123456789abcdef") != std::string::npos) {
    throw Refusal(grpc::INVALID_ARGUMENT, "a sha256 must be 64 lower-case hex digits");
  }
  return storage_.Uploads(user) / sha256;
}

void Uploads::Charge(const std::string& user, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  int64_t& used = used_bytes_[user];
  if (bytes > 0 && bytes > quota_bytes_ - used) {
    throw Refusal(grpc::RESOURCE_EXHAUSTED,
                  "an upload of {} would pass your quota of {}, of which {} is used; delete old "
                  "jobs to free their files",
                  FormatBytes(bytes), FormatBytes(quota_bytes_), FormatBytes(used));
  }
  used += bytes;
}

bool Uploads::Has(const std::string& user, const std::string& sha256) const {
  // The time of last access marks a use, and leaves alone what caches may know of the file.
  const timespec times[] = {{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}};
  return utimensat(AT_FDCWD, PathOf(user, sha256).c_str(), times, 0) == 0;
}

void Uploads::Add(const std::string& user, const std::string& sha256, int64_t size,
                  const std::function<std::string()>& next) {
  if (size < 0) throw Refusal(grpc::INVALID_ARGUMENT, "size_bytes is negative");
  const fs::path path = PathOf(user, sha256);
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), gettid());
  const bool first = fs::create_directories(path.parent_path());
  if (first) SyncFolders(storage_.users() / user);
  Charge(user, size);
  try {
    ReceiveFile(partial, sha256, size, next);
    const bool added = link(partial.c_str(), path.c_str()) == 0;
    if (!added && errno != EEXIST) ThrowErrno("cannot store " + path.string());
    if (!added) Charge(user, -size);
  } catch (...) {
    unlink(partial.c_str());
    Charge(user, -size);
    throw;
  }
  fs::remove(partial);
  Sync(path.parent_path());
}

void Uploads::Link(const std::string& user, const std::string& sha256, const fs::path& to) const {
  if (!Has(user, sha256)) throw Refusal(grpc::NOT_FOUND, "you have not uploaded {}", sha256);
  std::error_code error;
  fs::create_directories(to.parent_path(), error);
  if (!error) fs::create_hard_link(PathOf(user, sha256), to, error);
  if (error == std::errc::file_exists || error == std::errc::not_a_directory) {
    throw Refusal(grpc::INVALID_ARGUMENT, "the path of the input {} clashes with another's",
                  Printable(to.filename().string()));
  }
  if (error) throw std::system_error(error, "cannot link " + to.string());
}

std::set<ino_t> Uploads::LinkedIn(const fs::path& folder) {
  std::set<ino_t> inodes;
  for (const fs::path& file : FilesUnder(folder)) {
    struct stat status = {};
    if (stat((folder / file).c_str(), &status) == 0) inodes.insert(status.st_ino);
  }
  return inodes;
}

void Uploads::RemoveUnused(const std::set<ino_t>& released) {
  const auto cutoff =
      std::chrono::system_clock::to_time_t(std::chrono::system_clock::now() - kGrace);
  ForEachUpload(storage_, [&](const std::string& user, const fs::path& path) {
    struct stat status = {};
    if (path.extension() == ".partial" || stat(path.c_str(), &status) != 0) return;
    const bool due = status.st_atime < cutoff || released.contains(status.st_ino);
    if (status.st_nlink == 1 && due && fs::remove(path)) {
      Charge(user, -status.st_size);
    }
  });
}

}  // namespace ft::server
