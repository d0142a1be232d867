#include "worker/train/result.h"

#include <fmt/format.h>

#include "common/text.h"
#include "proto/spec/spec.h"
#include "worker/train/checkpoints.h"

namespace ft::train {
namespace {

constexpr int kMostSaveThreads = 8;
// Of the host's memory, over all of a machine's ranks.
constexpr double kSaveBufferShare = 0.4;

hub::ModelCard CardOf(const Job& job, const v1::SummaryEvent& summary) {
  hub::ModelCard card = {.name = job.spec.name(),
                         .base_model = job.base_weights ? job.spec.model() : "",
                         .base_revision = job.base.commit,
                         .adapter = job.layout.adapter.has_value(),
                         .job_yaml = spec::ToYaml(job.spec),
                         .data_fingerprint = job.dataset.fingerprint,
                         .figures = {{"Steps", FormatCount(summary.steps())},
                                     {"Tokens", FormatCount(summary.tokens())},
                                     {"Final loss", fmt::format("{:.4f}", summary.loss())}}};
  if (summary.has_eval_loss()) {
    card.figures.emplace_back("Evaluation loss", fmt::format("{:.4f}", summary.eval_loss()));
  }
  return card;
}

}  // namespace

std::string_view WeightsStem(const model::ModelLayout& layout) {
  return layout.adapter ? "adapter_model" : "model";
}

persist::SaveOptions SaveOptionsOf(const Job& job, const weights::World& world) {
  const plan::Machine machine = job.MachineWith(0, world.size());
  return {.rank = world.rank(),
          .threads = std::min(job.threads, kMostSaveThreads),
          .buffer_bytes = static_cast<int64_t>(machine.host_bytes * kSaveBufferShare)};
}

void WriteResultFiles(const Job& job, at::ScalarType type, const v1::SummaryEvent& summary,
                      const fs::path& folder) {
  if (job.layout.adapter) {
    hub::WriteAdapterConfig(*job.layout.adapter, folder);
  } else {
    hub::WriteModelConfig(job.layout.config, persist::FileType(type), folder);
  }
  hub::WriteGenerationConfig(job.base.folder, job.dataset.stop_tokens, folder);
  hub::WriteModelCard(CardOf(job, summary), folder);
  for (const fs::path& file : job.dataset.tokenizer_files) {
    WriteFileAtomically(folder / file.filename(), MappedFile(file).bytes());
  }
}

void LinkFile(const fs::path& from, const fs::path& to) {
  std::error_code cannot_link;
  fs::create_hard_link(from, to, cannot_link);
  if (cannot_link) fs::copy_file(from, to);
}

void LinkResultFiles(const fs::path& from, const fs::path& to) {
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    if (entry.is_regular_file() && !IsTrainingState(entry.path())) {
      LinkFile(entry.path(), to / entry.path().filename());
    }
  }
}

void SyncFolder(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder))
    Sync(entry.path());
  Sync(folder);
  Sync(folder.parent_path());
}

}  // namespace ft::train
