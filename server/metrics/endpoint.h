#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>

namespace httplib {
class Server;
}

namespace ft::server {

// Serves /metrics over HTTP from construction to destruction. prometheus-cpp's own server is not
// used because its TLS does not work with OpenSSL 3.
class MetricsEndpoint {
 public:
  struct Options {
    // HOST:PORT.
    std::string address;
    // The key and certificates, if it is to speak TLS.
    std::filesystem::path tls_file;
    // If set, says whether a scrape's bearer token is good.
    std::function<bool(const std::string& token)> admits;
    std::function<std::string()> exposition;
  };

  explicit MetricsEndpoint(const Options& options);
  ~MetricsEndpoint();

  int port() const { return port_; }

 private:
  std::unique_ptr<httplib::Server> server_;
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace ft::server
