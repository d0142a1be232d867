#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ft/v1/fleet.pb.h"
#include "proto/rpc/channel.h"

namespace ft::agent {

// The coordinator cannot be reached, or could not take the report. A later try may work.
class LinkError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// One connection to the coordinator. After a LinkError, make a new one.
class Link {
 public:
  // `ring` is called from another thread when the coordinator has new orders, or has gone.
  Link(const rpc::Endpoint& endpoint, const std::string& worker, std::function<void()> ring);
  ~Link();

  // Throws InputError if the coordinator will have nothing to do with this worker.
  v1::ReportResponse Report(const v1::ReportRequest& request);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace ft::agent
