#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/files.h"
#include "worker/hub/hub_api.h"
#include "worker/hub/repo_id.h"

namespace ft::hub {

// One repository's part of the cache that huggingface_hub also uses, with the same locks:
//
//   blobs/<hash>               a file, once it is whole and checked
//   snapshots/<commit>/<path>  a link to its blob
//   refs/<revision>            the commit that a branch or tag last pointed to
//   trees/<commit>.json        the commit's listing
class RepoCache {
 public:
  explicit RepoCache(const RepoId& repo);

  fs::path SnapshotFolder(const std::string& commit) const;

  // Empty if nothing of that revision is here.
  std::string FindCommit(const std::string& revision) const;
  std::optional<Listing> FindListing(const std::string& commit) const;
  // Whether the Hub, when last asked, let anyone read the repository.
  bool IsPublic() const;

  void Remember(const std::string& revision, const HubApi::Revision& resolved) const;
  void Remember(const std::string& commit, const Listing& listing) const;

  bool Has(const std::string& commit, const std::string& path, const RepoFile& file) const;
  // How much of the file is on disk, from this or any other commit.
  int64_t BytesHeld(const RepoFile& file) const;

  // Downloads what is missing of a file, or waits for the process that does. `on_progress` is told
  // how many of its bytes are here.
  void Fetch(const HubApi& api, const std::string& commit, const std::string& path,
             const RepoFile& file, const std::function<void(int64_t)>& on_progress) const;

 private:
  fs::path folder_;
  fs::path locks_;
};

}  // namespace ft::hub
