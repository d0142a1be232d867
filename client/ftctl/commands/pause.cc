#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunPause(Session& session, const Arguments& arguments) {
  session.AwaitStop(session.client().Pause(arguments.job));
}

}  // namespace

Command PauseCommand() {
  return {.name = "pause",
          .summary = "Checkpoint a job and free its devices until `resume`",
          .examples = {"JOB"},
          .parameters = {JobParameter()},
          .run = RunPause};
}

}  // namespace ft::ftctl
