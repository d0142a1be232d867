#include "server/jobs/secrets.h"

namespace ft::server {

Secrets::Secrets(fs::path folder) : folder_(std::move(folder)) {
  fs::create_directories(folder_);
  fs::permissions(folder_, fs::perms::owner_all);
}

void Secrets::Save(const std::string& job, const v1::HubAccess& access) const {
  WriteFileAtomically(folder_ / job, access.SerializeAsString(), 0600);
}

std::optional<v1::HubAccess> Secrets::Load(const std::string& job) const {
  v1::HubAccess access;
  if (!fs::exists(folder_ / job) || !access.ParseFromString(ReadFile(folder_ / job))) {
    return std::nullopt;
  }
  return access;
}

void Secrets::Erase(const std::string& job) const { fs::remove(folder_ / job); }

std::vector<std::string> Secrets::Jobs() const {
  std::vector<std::string> jobs;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    jobs.push_back(entry.path().filename());
  }
  return jobs;
}

}  // namespace ft::server
