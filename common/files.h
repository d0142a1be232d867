#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace ft {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// Throws std::system_error for the current errno.
[[noreturn]] void ThrowErrno(const std::string& what);

// open(2) with O_CLOEXEC. A missing or forbidden file is an InputError.
Descriptor OpenFile(const fs::path& path, int flags, unsigned mode = 0644);

std::string ReadFile(const fs::path& path);

// Hands over a file from `offset` on, in pieces of at most 1 MiB, until `take` returns false.
void ReadInPieces(const fs::path& path, const std::function<bool(std::string_view)>& take,
                  int64_t offset = 0);

// Writes all of `bytes` at `offset`. `path` only names the file in errors.
void WriteAt(const Descriptor& file, std::string_view bytes, int64_t offset, const fs::path& path);

// After a crash the file holds its old contents or the new ones, never a part.
void WriteFileAtomically(const fs::path& path, std::string_view bytes, unsigned mode = 0644);

// Makes a hard link, or where the file system cannot, a copy.
void LinkOrCopy(const fs::path& from, const fs::path& to);

// Flushes a file, or a folder's list of entries, to disk.
void Sync(const fs::path& path);

}  // namespace ft
