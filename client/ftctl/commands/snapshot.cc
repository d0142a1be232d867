#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunSnapshot(Session& session, const Arguments&) {
  session.Capture(v1::ArtifactEvent::SNAPSHOT);
}

}  // namespace

Command SnapshotCommand() {
  return {.name = "snapshot",
          .summary = "Take a snapshot of a running job's memory",
          .examples = {"JOB -o snapshot"},
          .parameters = {JobParameter(), OutputParameter()},
          .run = RunSnapshot};
}

}  // namespace ft::ftctl
