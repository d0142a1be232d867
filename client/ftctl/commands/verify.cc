#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunVerify(Session& session, const Arguments& arguments) {
  if (!arguments.output.empty()) client::CheckDownloadFolder(arguments.output);
  const v1::Job job = session.Follow(session.Submit({.kind = v1::JOB_KIND_VERIFY}));
  // The report of a failed comparison matters most.
  for (const v1::Artifact& artifact : session.client().Artifacts(job.id())) {
    if (artifact.kind() != v1::ArtifactEvent::REPORT) continue;
    session.FetchAndSummarize(job.id(), artifact, arguments.output);
    break;
  }
  session.RequireSuccess(job);
}

}  // namespace

Command VerifyCommand() {
  return {.name = "verify",
          .summary = "Compare the fast path with the reference on a job's own model and batch",
          .examples = {"job.yaml -o report", "job.yaml --set train.precision=float32"},
          .parameters = {FileParameter(), SetParameter(), OutputParameter()},
          .run = RunVerify};
}

}  // namespace ft::ftctl
