#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace ft::rpc {

// The largest message that either side accepts.
inline constexpr int kMaxMessageBytes = 16 << 20;

// A container's host name changes with each start, and the private worker must be known again.
inline constexpr const char* kPrivateWorkerName = "local";

// How to reach a coordinator.
struct Endpoint {
  // HOST:PORT, or `unix:PATH` for the owner's socket.
  std::string address;
  std::filesystem::path token_file;
  // Who vouches for the coordinator. Without it a loopback address is dialled in plain text, and
  // any other must have a certificate that the system trusts.
  std::filesystem::path ca_file;
};

// A channel that reconnects within a second and notices a dead peer, with the caller's token.
class Connection {
 public:
  // Does not wait for the coordinator. Throws InputError for a file that cannot be used.
  explicit Connection(const Endpoint& endpoint);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Adds the token. Every call needs this.
  void Authorize(grpc::ClientContext& context) const;

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::string authorization_;
};

// Whether a HOST:PORT can be reached only from this machine.
bool IsLoopback(std::string_view address);

}  // namespace ft::rpc
