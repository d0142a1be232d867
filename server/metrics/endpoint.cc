#include "server/metrics/endpoint.h"

#include <httplib.h>

#include "common/errors.h"
#include "common/text.h"

namespace ft::server {

MetricsEndpoint::MetricsEndpoint(const Options& options) {
  const char* pem = options.tls_file.c_str();
  server_ = options.tls_file.empty() ? std::make_unique<httplib::Server>()
                                     : std::make_unique<httplib::SSLServer>(pem, pem);
  if (!server_->is_valid()) throw UsageError("{} is not a key with its certificate", pem);
  server_->set_payload_max_length(0);
  // An open connection would hold a thread, and hold up the coordinator's exit.
  server_->set_keep_alive_max_count(1).set_keep_alive_timeout(2);
  // The library's default would let a second coordinator share the port.
  server_->set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server_->Get("/metrics", [options](const httplib::Request& request, httplib::Response& response) {
    const std::string header = request.get_header_value("Authorization");
    if (options.admits && !options.admits(header.substr(header.find(' ') + 1))) {
      response.status = 401;
      response.set_header("WWW-Authenticate", "Bearer");
    } else {
      response.set_content(options.exposition(), "text/plain; version=0.0.4; charset=utf-8");
    }
  });

  const size_t colon = options.address.rfind(':');
  const std::string host =
      ReplaceAll(ReplaceAll(options.address.substr(0, colon), "[", ""), "]", "");
  port_ = std::stoi(options.address.substr(colon + 1));
  if (port_ == 0) {
    port_ = server_->bind_to_any_port(host);
  } else if (!server_->bind_to_port(host, port_)) {
    port_ = -1;
  }
  if (port_ < 0) throw InputError("cannot serve metrics on {}; is it in use?", options.address);
  thread_ = std::jthread([this] { server_->listen_after_bind(); });
  // Stopping it any earlier would do nothing.
  while (!server_->is_running()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

MetricsEndpoint::~MetricsEndpoint() { server_->stop(); }

}  // namespace ft::server
