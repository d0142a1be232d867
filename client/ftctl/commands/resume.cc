#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunResume(Session& session, const Arguments& arguments) {
  const v1::Job job = session.client().Resume(arguments.job, arguments.overrides);
  session.Report(job, job.id() + "  " + StateText(job.state()));
  if (arguments.json) return;
  session.console().Err(Labelled("follow it", session.Suggest("watch " + job.id())));
}

}  // namespace

Command ResumeCommand() {
  return {
      .name = "resume",
      .summary = "Queue a paused, failed or cancelled job again, from its last checkpoint",
      .examples = {"JOB", "JOB --set resources.gpus=4"},
      .parameters = {JobParameter(),
                     {"--set", &Arguments::overrides,
                      "Replaces a key of resources, sharding, checkpoint or profile", "KEY=VALUE"}},
      .run = RunResume};
}

}  // namespace ft::ftctl
