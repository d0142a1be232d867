#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/files.h"
#include "ft/v1/jobs.pb.h"

namespace ft::server {

// Each job's Hub credentials, in a file of its own on the coordinator's disk. They stay out of the
// database, whose journal and backups would keep them after the job has ended.
class Secrets {
 public:
  explicit Secrets(fs::path folder);

  void Save(const std::string& job, const v1::HubAccess& access) const;
  std::optional<v1::HubAccess> Load(const std::string& job) const;
  void Erase(const std::string& job) const;
  std::vector<std::string> Jobs() const;

 private:
  fs::path folder_;
};

}  // namespace ft::server
