#pragma once

#include <string>
#include <vector>

namespace ft::server {

// In PEM form.
struct Certificate {
  std::string key;
  std::string certificate;
};

// A self-signed certificate for these host names and addresses, valid for ten years. Clients trust
// it directly, and it can vouch for no other.
Certificate MakeCertificate(const std::vector<std::string>& hosts);

}  // namespace ft::server
