#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunDown(Session& session, const Arguments& arguments) {
  Console& console = session.console();
  const bool was_up = session.client().IsUp();
  if (console.live()) console.ShowProgress("stopping; running jobs checkpoint first", 0, 0);
  v1::ShutDownResponse stopped;
  for (const std::string& job : session.client().StopPrivateService())
    stopped.add_stopped_jobs(job);
  console.EndProgress();
  if (arguments.json) return session.PrintJson(stopped);
  console.Err(was_up || !stopped.stopped_jobs().empty() ? "The private service has stopped."
                                                        : "The private service was not running.");
  for (const std::string& job : stopped.stopped_jobs()) {
    console.Err("Job " + job + " goes on at its next start.");
  }
}

}  // namespace

Command DownCommand() {
  return {
      .name = "down",
      .summary = "Stop the private service; running jobs checkpoint and go on at its next start",
      .examples = {""},
      .run = RunDown};
}

}  // namespace ft::ftctl
