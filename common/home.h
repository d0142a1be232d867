#pragma once

#include <string>

#include "common/files.h"

namespace ft {

// The folder where a coordinator keeps its state, and where its owner's programs find it.
class Home {
 public:
  // An empty `folder` means FT_HOME, or else `finetuned` in the XDG state folder. The folder is
  // made if need be, for this user alone.
  explicit Home(const fs::path& folder = {});

  const fs::path& folder() const { return folder_; }
  fs::path server_lock() const { return folder_ / "server.lock"; }
  fs::path worker_lock() const { return folder_ / "worker.lock"; }
  fs::path server_log() const { return folder_ / "server.log"; }
  fs::path worker_log() const { return folder_ / "worker.log"; }

  // The owner's socket, `run/server.sock`, as a gRPC address that is valid while this object lives.
  std::string SocketAddress() const { return "unix:" + SocketPath(); }
  // Whether a coordinator accepts connections there. Far quicker than gRPC's reconnection.
  bool Listening() const;

 private:
  std::string SocketPath() const;

  fs::path folder_;
  Descriptor run_folder_;
};

}  // namespace ft
