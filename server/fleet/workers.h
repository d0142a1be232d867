#pragma once

#include <map>
#include <set>
#include <string>

#include "server/jobs/attempts.h"

namespace ft::server {

// The workers and their leases.
class Workers {
 public:
  struct Member {
    v1::Worker info;
    // Empty until it has reported to this run of the coordinator.
    std::string incarnation;
    std::set<std::string> earlier_incarnations;
    int64_t last_report = 0;
    double silent_seconds = 0;
    bool leaving = false;
    // Its lease has run out, and its ranks are given up.
    bool lost = false;
    // The devices that it last said a process holds, whether or not that process is still wanted.
    std::set<std::string> occupied;

    bool TakesJobs() const { return info.connected() && !info.drained() && !leaving; }
  };

  Workers(Context& context, Attempts& attempts);

  const std::map<std::string, Member>& members() const { return members_; }

  v1::ReportResponse Report(const v1::ReportRequest& request);

  // Runs the leases down by `seconds`.
  void Age(double seconds);

  // Ends the lease of a worker that is known to be dead, if there is one of that name.
  void GiveUp(const std::string& name, const std::string& reason);

  void Drain(const std::string& name, bool drained);

  // With the job on each device.
  v1::Worker Describe(const Member& member) const;

  // Whether the coordinator has just started and some worker has yet to find it again. A decision
  // made now might preempt a job for want of devices that are about to appear.
  bool Settling() const;

  // Whether a worker that is about to exit still has checkpoints to hand over.
  bool AnyHandingOver() const;

 private:
  Member& Admit(const v1::ReportRequest& request);
  void Evict(const std::string& name, const std::string& reason);
  void Forget(const std::string& name);

  Context& context_;
  Attempts& attempts_;
  std::map<std::string, Member> members_;
};

}  // namespace ft::server
