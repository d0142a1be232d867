#pragma once

// The handlers that are more than one call to the coordinator.

#include "ft/v1/jobs.grpc.pb.h"
#include "server/rpc/backend.h"

namespace ft::server {

// Waits for a stream's bell, for as long as a heartbeat may be put off. Returns whether it rang.
// Throws once the client has gone or the server is stopping.
bool AwaitBell(const Backend& backend, const grpc::ServerContext& context,
               Doorbells::Listener& listener);

// A watcher is a cursor into the stored log, so a slow one costs only its own thread.
// `check_caller` is called as the stream goes on.
void StreamEvents(Backend& backend, const grpc::ServerContext& context, const Caller& caller,
                  const v1::WatchJobRequest& request, const std::function<void()>& check_caller,
                  grpc::ServerWriter<v1::WatchJobResponse>& writer);

v1::ListArtifactsResponse DescribeArtifacts(std::vector<v1::Artifact> artifacts);

void StreamFile(const std::vector<v1::Artifact>& artifacts, const v1::ReadArtifactRequest& request,
                grpc::ServerWriter<v1::ReadArtifactResponse>& writer);

void ReceiveUpload(Uploads& uploads, const Caller& caller,
                   grpc::ServerReader<v1::UploadRequest>& reader);

}  // namespace ft::server
