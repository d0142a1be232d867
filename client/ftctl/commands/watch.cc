#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunWatch(Session& session, const Arguments& arguments) {
  const v1::Job job = session.Follow(session.client().Get(arguments.job));
  session.RequireSuccess(job);
  session.ShowResult(job);
}

}  // namespace

Command WatchCommand() {
  return {.name = "watch",
          .summary = "Replay a job from its first event, then follow it",
          .examples = {"JOB", "JOB --json | jq 'select(.step) | .step.loss'"},
          .parameters = {JobParameter()},
          .run = RunWatch};
}

}  // namespace ft::ftctl
