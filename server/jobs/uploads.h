#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "server/jobs/storage.h"

namespace ft::server {

// Users' files, stored by user and content hash. A job holds hard links to those that it reads, so
// a file's link count says whether any job needs it. Any thread may call.
class Uploads {
 public:
  // How long a file stays after its last use, once no job holds it.
  static constexpr std::chrono::hours kGrace{1};

  Uploads(const Storage& storage, int64_t quota_bytes);

  int64_t quota_bytes() const { return quota_bytes_; }

  // Counts as a use.
  bool Has(const std::string& user, const std::string& sha256) const;

  // Stores the parts that `next` gives until it gives an empty one.
  void Add(const std::string& user, const std::string& sha256, int64_t size,
           const std::function<std::string()>& next);

  void Link(const std::string& user, const std::string& sha256, const fs::path& to) const;

  // The files that `folder` holds links to, by inode.
  static std::set<ino_t> LinkedIn(const fs::path& folder);

  // Removes the files that no job holds, if they are past their grace or among `released`.
  void RemoveUnused(const std::set<ino_t>& released = {});

 private:
  fs::path PathOf(const std::string& user, const std::string& sha256) const;
  void Charge(const std::string& user, int64_t bytes);

  const Storage& storage_;
  const int64_t quota_bytes_;
  std::mutex mutex_;
  // Including uploads under way.
  std::map<std::string, int64_t> used_bytes_;
};

}  // namespace ft::server
