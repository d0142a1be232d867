#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/home.h"

namespace ft::client {

// The processes of this user's own coordinator and worker. Any number of clients may use one at
// once: a lock in FT_HOME lets only one of them start or stop it.
class PrivateService {
 public:
  const Home& home() const { return home_; }

  // Starts whichever program is not running, and returns when the coordinator listens and a new
  // worker has joined it, which `has_worker` tells. Throws InputError if either exits instead.
  void Start(const std::function<bool()>& has_worker) const;

  // The same, for a client that was already connected: it must not undo a Stop.
  void Revive(const std::function<bool()>& has_worker) const;

  // Calls `shut_down` if anything runs, and returns when both programs have gone.
  void Stop(const std::function<void()>& shut_down) const;

  // The variables that are set now, to something other than what the running service was given.
  std::vector<std::string> IgnoredSettings() const;

 private:
  void StartMissing(const std::function<bool()>& has_worker) const;

  Home home_;
};

}  // namespace ft::client
