#pragma once

#include <grpcpp/server_context.h>

#include <functional>
#include <string_view>

#include "server/metrics/metrics.h"
#include "server/rpc/tokens.h"

namespace ft::server {

struct Method {
  std::string_view name;
  // An admin may also do what a user may. The owner may do everything.
  Role role = Role::kUser;
  bool streams = false;
};

// What every call passes through: it checks the caller, turns exceptions into a status, and counts.
class Gate {
 public:
  // `tokens` is null for the Unix socket, where every caller is the owner.
  Gate(Tokens* tokens, Metrics& metrics) : tokens_(tokens), metrics_(metrics) {}

  grpc::Status Serve(const grpc::ServerContext& context, const Method& method,
                     const std::function<void(const Caller&)>& handler) const;

  // Throws a Refusal. A long stream calls it again, so that revoking a token ends the stream.
  Caller Identify(const grpc::ServerContext& context, const Method& method) const;

 private:
  Tokens* tokens_;
  Metrics& metrics_;
};

}  // namespace ft::server
