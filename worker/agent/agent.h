#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "common/home.h"
#include "worker/agent/devices.h"
#include "worker/agent/link.h"
#include "worker/agent/rank.h"

namespace ft::agent {

struct AgentOptions {
  std::string name;
  // With no address, the worker is the private one of the coordinator in its home.
  rpc::Endpoint endpoint;
  fs::path trainer;
  Timeouts timeouts;
};

// A worker: it reports its ranks to the coordinator and brings them into line with the answer.
// While the coordinator is away they train on, and what they say is kept for it.
class Agent {
 public:
  // Waits until the trainers of any earlier worker of this name and home are gone.
  Agent(const Home& home, const Devices& devices, AgentOptions options);

  // Returns after Leave, once the ranks have stopped. Destruction kills any that still run.
  void Run();

  // Has the ranks checkpoint and stop. Any thread may call.
  void Leave();

 private:
  using Clock = std::chrono::steady_clock;
  using Key = std::tuple<std::string, int, int>;

  static Key KeyOf(const v1::RankId& id) { return {id.job(), id.attempt(), id.rank()}; }

  void Notify(bool urgent);
  void AwaitReasonToReport();
  // Returns false if the worker should give up instead.
  bool AwaitCoordinator(Clock::time_point last_contact);
  v1::ReportRequest MakeReport();
  // Returns whether the worker has any rank left.
  bool Reconcile(const v1::ReportRequest& report, const v1::ReportResponse& orders);
  std::unique_ptr<Rank> StartRank(v1::RankOrder order);

  const Home& home_;
  const Devices& devices_;
  const bool is_private_;
  AgentOptions options_;
  const Descriptor trainers_lock_;
  v1::ReportRequest identity_;
  Clock::time_point last_report_;
  Clock::time_point last_survey_;
  // When a worker that is leaving stops waiting for a coordinator to take its last reports.
  std::optional<Clock::time_point> give_up_time_;

  std::mutex news_mutex_;
  std::condition_variable news_;
  bool has_news_ = false;
  bool urgent_ = true;

  std::mutex ranks_mutex_;
  bool leaving_ = false;
  std::map<Key, std::unique_ptr<Rank>> ranks_;
};

}  // namespace ft::agent
