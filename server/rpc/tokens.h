#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/files.h"

namespace ft::server {

// Whoever comes over the Unix socket. No token may have this name.
inline constexpr std::string_view kOwnerName = "owner";

enum class Role { kAdmin, kUser, kWorker, kMetrics };

std::string_view RoleName(Role role);

struct Identity {
  std::string name;
  Role role = Role::kUser;
};

// The file of named tokens. It holds only their hashes. A change by another process counts from the
// next call. Any thread may call.
class Tokens {
 public:
  explicit Tokens(const fs::path& home) : path_(home / "tokens") {}

  // Returns the new token, which cannot be shown again.
  std::string Add(const std::string& name, std::string_view role);
  void Revoke(const std::string& name);
  std::vector<Identity> List();
  std::optional<Identity> Find(std::string_view token);

 private:
  struct Entry {
    Identity identity;
    std::string sha256;
  };

  // Keeps other processes from changing the file.
  Descriptor LockForChange() const;
  void Reload();
  void Save(const std::vector<Entry>& entries) const;

  const fs::path path_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  // Which state of the file `entries_` holds.
  std::string version_;
};

}  // namespace ft::server
