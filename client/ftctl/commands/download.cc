#include <algorithm>

#include "client/ftctl/command.h"
#include "client/ftctl/describe.h"
#include "common/errors.h"
#include "common/files.h"
#include "proto/spec/spec.h"

namespace ft::ftctl {
namespace {

v1::Artifact ChosenArtifact(client::Client& client, const Arguments& arguments) {
  if (arguments.artifact == 0) return client.Artifact(arguments.job, v1::ArtifactEvent::RESULT);
  const std::vector<v1::Artifact> all = client.Artifacts(arguments.job);
  const auto found =
      std::ranges::find(all, static_cast<uint32_t>(arguments.artifact), &v1::Artifact::sequence);
  if (found != all.end()) return *found;
  throw InputError("job {0} has no artifact {1}; `ftctl artifacts {0}` lists what it has",
                   arguments.job, arguments.artifact);
}

// Checkpoints are converted and adapters merged where the tensors are, by a job of their own.
v1::Artifact DownloadExport(Session& session, const Arguments& arguments) {
  client::Client& client = session.client();
  const v1::Job job = session.Follow(client.Export(arguments.job, arguments.step, arguments.merge));
  session.RequireSuccess(job);
  v1::Artifact result = client.Artifact(job.id(), v1::ArtifactEvent::RESULT);
  session.Download(job.id(), result, arguments.output);
  client.Delete(job.id());
  return result;
}

void RunDownload(Session& session, const Arguments& arguments) {
  const bool converts = arguments.merge || arguments.step > 0;
  if (converts && arguments.artifact > 0) {
    throw UsageError("--artifact takes files as they are; use it without --merge and --step");
  }
  client::CheckDownloadFolder(arguments.output);
  v1::Artifact artifact =
      converts ? DownloadExport(session, arguments) : ChosenArtifact(session.client(), arguments);
  if (!converts) session.Download(arguments.job, artifact, arguments.output);

  const fs::path folder = fs::canonical(arguments.output);
  artifact.set_path(folder);
  if (arguments.json || artifact.kind() != v1::ArtifactEvent::RESULT) {
    return session.Report(artifact, Labelled(spec::Spelling(artifact.kind()), artifact.path()));
  }
  session.console().Out(HowToLoad(folder, fs::exists(folder / "adapter_config.json")));
}

}  // namespace

Command DownloadCommand() {
  return {.name = "download",
          .summary = "Fetch a job's result, or a checkpoint, as a transformers or PEFT folder",
          .examples = {"JOB out", "JOB merged --merge", "JOB early --step 200"},
          .parameters = {JobParameter(),
                         {"DIR", &Arguments::output, "A new or empty folder"},
                         {"--merge", &Arguments::merge, "Fold the adapter into the base model"},
                         {"--step", &Arguments::step, "Take the checkpoint of this step", "N"},
                         {"--artifact", &Arguments::artifact,
                          "Take this one of `ftctl artifacts`, as it is", "N"}},
          .run = RunDownload};
}

}  // namespace ft::ftctl
