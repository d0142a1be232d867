#include "ft/v1/fleet.grpc.pb.h"
#include "server/rpc/streams.h"

namespace ft::server {
namespace {

class FleetService final : public v1::FleetService::Service {
 public:
  FleetService(Backend& backend, Gate gate) : backend_(backend), gate_(gate) {}

  grpc::Status Report(grpc::ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportResponse* response) override {
    return gate_.Serve(*context, {"Report", Role::kWorker}, [&](const Caller& /*caller*/) {
      *response = backend_.coordinator.Call(
          [&](Cluster& cluster) { return cluster.workers().Report(*request); });
    });
  }

  grpc::Status Listen(grpc::ServerContext* context, const v1::ListenRequest* request,
                      grpc::ServerWriter<v1::ListenResponse>* writer) override {
    const Method method{.name = "Listen", .role = Role::kWorker, .streams = true};
    return gate_.Serve(*context, method, [&](const Caller& /*caller*/) {
      Doorbells::Listener listener(backend_.coordinator.worker_bells(), request->worker());
      while (writer->Write({})) {
        while (!AwaitBell(backend_, *context, listener)) gate_.Identify(*context, method);
      }
    });
  }

 private:
  Backend& backend_;
  const Gate gate_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFleetService(Backend& backend, Gate gate) {
  return std::make_unique<FleetService>(backend, gate);
}

}  // namespace ft::server
