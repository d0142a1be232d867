#include "worker/agent/link.h"

#include <grpcpp/channel.h>

#include <atomic>
#include <thread>

#include "common/errors.h"
#include "ft/v1/fleet.grpc.pb.h"

namespace ft::agent {

struct Link::Parts {
  explicit Parts(const rpc::Endpoint& endpoint)
      : connection(endpoint), stub(connection.channel()) {}

  rpc::Connection connection;
  v1::FleetService::Stub stub;
  grpc::ClientContext listening;
  std::atomic<bool> deaf = false;
  std::jthread listener;
};

Link::Link(const rpc::Endpoint& endpoint, const std::string& worker, std::function<void()> ring)
    : parts_(std::make_unique<Parts>(endpoint)) {
  parts_->connection.Authorize(parts_->listening);
  parts_->listener = std::jthread([&parts = *parts_, worker, ring = std::move(ring)] {
    v1::ListenRequest request;
    request.set_worker(worker);
    const auto stream = parts.stub.Listen(&parts.listening, request);
    for (v1::ListenResponse bell; stream->Read(&bell);) ring();
    stream->Finish();
    parts.deaf = true;
    ring();
  });
}

Link::~Link() { parts_->listening.TryCancel(); }

v1::ReportResponse Link::Report(const v1::ReportRequest& request) {
  const bool was_deaf = parts_->deaf;
  grpc::ClientContext context;
  parts_->connection.Authorize(context);
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(10));
  v1::ReportResponse response;
  const grpc::Status status = parts_->stub.Report(&context, request, &response);
  switch (status.error_code()) {
    case grpc::OK:
      if (was_deaf) throw LinkError("the connection broke");
      return response;
    case grpc::UNAUTHENTICATED:
    case grpc::PERMISSION_DENIED:
    case grpc::FAILED_PRECONDITION:
    case grpc::INVALID_ARGUMENT:
      throw InputError("{}", status.error_message());
    default:
      throw LinkError(status.error_message());
  }
}

}  // namespace ft::agent
