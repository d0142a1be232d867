#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunCancel(Session& session, const Arguments& arguments) {
  session.AwaitStop(session.client().Cancel(arguments.job));
}

}  // namespace

Command CancelCommand() {
  return {.name = "cancel",
          .summary = "Checkpoint a job and end it",
          .examples = {"JOB"},
          .parameters = {JobParameter()},
          .run = RunCancel};
}

}  // namespace ft::ftctl
