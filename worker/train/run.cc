#include "worker/train/run.h"

#include <spdlog/spdlog.h>

#include "worker/hub/merge.h"
#include "worker/train/job.h"
#include "worker/train/result.h"
#include "worker/train/trainer.h"
#include "worker/train/verify.h"

namespace ft::train {
namespace {

void Preview(Supervisor& supervisor) {
  const Job job = PrepareJob(supervisor);
  for (v1::RowEvent& row :
       data::PreviewRows(job.data_request, job.dataset, supervisor.task().preview_rows())) {
    v1::Event event;
    *event.mutable_row() = std::move(row);
    supervisor.Emit(std::move(event));
  }
}

void DryRun(Supervisor& supervisor) {
  const Job job = PrepareJob(supervisor);
  const plan::Machine machine =
      job.MachineWith(job.device.memory_bytes, job.spec.resources().gpus());
  AnnouncePlan(supervisor, job, plan::MakePlan(job.spec, job.layout, job.workload, machine),
               machine);
}

void Export(Supervisor& supervisor) {
  const v1::TrainerTask& task = supervisor.task();
  const fs::path folder = fs::path(task.attempt_dir()) / "result";
  fs::create_directories(folder);
  if (task.export_merged() && fs::exists(fs::path(task.export_source()) / hub::kAdapterFile)) {
    hub::MergeAdapter(task.export_source(), FetchBase(supervisor, /*with_weights=*/true).folder,
                      folder, task.threads(), supervisor.progress());
  } else {
    LinkResultFiles(task.export_source(), folder);
  }
  SyncFolder(folder);
  supervisor.Publish(v1::ArtifactEvent::RESULT, folder, 0);
}

v1::Outcome::Kind Train(Supervisor& supervisor) {
  const v1::TrainerTask& task = supervisor.task();
  Job job = PrepareJob(supervisor);
  const auto device = ops::OpenDevice(
      task.device(),
      {.threads = task.threads(), .deterministic = job.spec.train().deterministic()});
  if (task.kind() == v1::JOB_KIND_VERIFY) {
    Verify(supervisor, std::move(job), *device);
    return v1::Outcome::SUCCEEDED;
  }
  weights::World world(supervisor.rendezvous(), *device);
  try {
    return Trainer(supervisor, job, *device, world).Run();
  } catch (const c10::OutOfMemoryError&) {
    job.pins.set_memory_faults(job.pins.memory_faults() + 1);
    supervisor.Pin(job.pins);
    spdlog::error("out of memory; another attempt will plan for less");
    throw;
  }
}

}  // namespace

v1::Outcome::Kind RunTask(Supervisor& supervisor) {
  switch (supervisor.task().kind()) {
    case v1::JOB_KIND_PREVIEW:
      Preview(supervisor);
      break;
    case v1::JOB_KIND_DRY_RUN:
      DryRun(supervisor);
      break;
    case v1::JOB_KIND_EXPORT:
      Export(supervisor);
      break;
    default:
      return Train(supervisor);
  }
  return v1::Outcome::SUCCEEDED;
}

}  // namespace ft::train
