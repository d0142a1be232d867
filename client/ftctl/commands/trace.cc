#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunTrace(Session& session, const Arguments&) { session.Capture(v1::ArtifactEvent::TRACE); }

}  // namespace

Command TraceCommand() {
  return {.name = "trace",
          .summary = "Profile the next steps of a running job",
          .examples = {"JOB -o trace"},
          .parameters = {JobParameter(), OutputParameter()},
          .run = RunTrace};
}

}  // namespace ft::ftctl
