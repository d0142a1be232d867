#include "worker/train/observer.h"

#include <fmt/format.h>

#include "common/text.h"

namespace ft::train {
namespace {

using Owners = std::vector<std::pair<std::string_view, int64_t>>;

// `step` is the most that the gradients, activations and logits of a step have taken.
Owners OwnersOf(const HeldMemory& held, const ops::MemoryUse& use) {
  return {{"weights", held.weights},
          {"optimizer", held.optimizer},
          {"step", use.peak_bytes - held.weights - held.optimizer},
          {"peak", use.peak_bytes},
          {"reserved", use.reserved_bytes},
          {"offloaded", held.on_host}};
}

}  // namespace

Observer::Observer(Supervisor& supervisor, const Job& job, ops::Device& device,
                   weights::World& world)
    : supervisor_(supervisor),
      job_(job),
      spec_(job.spec.profile()),
      device_(device),
      world_(world) {
  if (spec_.has_snapshot_every_steps()) device.RecordAllocations(spec_.with_stack());
}

void Observer::RequestTrace(int64_t step) {
  if (trace_ || step == job_.workload.steps) return;
  trace_end_ =
      std::min<int64_t>(step + spec_.warmup_steps() + spec_.active_steps(), job_.workload.steps);
}

int64_t Observer::NextTraceEnd(int64_t step) const {
  if (trace_end_ > step) return trace_end_;
  const int64_t next =
      spec_.has_trace_every_steps() ? RoundUp(step + 1, spec_.trace_every_steps()) : INT64_MAX;
  return next <= job_.workload.steps ? next : INT64_MAX;
}

bool Observer::SnapshotDue(int64_t step) const {
  return spec_.has_snapshot_every_steps() && step % spec_.snapshot_every_steps() == 0;
}

bool Observer::Due(int64_t step) const {
  if (SnapshotDue(step) || (trace_ && step == trace_end_)) return true;
  const int64_t left = NextTraceEnd(step) - step;
  return !recorded_from_ && left <= spec_.active_steps() + (trace_ ? 0 : spec_.warmup_steps());
}

fs::path Observer::Folder(std::string_view kind, int64_t step) {
  fs::path folder = fs::path(supervisor_.task().attempt_dir()) /
                    fmt::format("{}-{}-step-{}", kind, ++folders_, step);
  fs::create_directories(folder);
  return folder;
}

fs::path Observer::FileOfRank(const fs::path& folder, std::string_view extension) const {
  return folder / fmt::format("rank-{}.{}", world_.rank(), extension);
}

void Observer::WriteTable(const fs::path& folder, const std::string& table) const {
  WriteFileAtomically(FileOfRank(folder, "txt"), table);
  if (world_.rank() == 0) WriteFileAtomically(folder / "summary.txt", table);
}

void Observer::AfterStep(int64_t step, const HeldMemory& held) {
  if (SnapshotDue(step)) Snapshot(step, held, /*alone=*/false);
  if (trace_ && step == trace_end_) {
    const fs::path folder = Folder("trace", step);
    device_.Synchronize();
    WriteTable(folder, trace_->Finish(FileOfRank(folder, "trace.json"), step - *recorded_from_));
    trace_.reset();
    recorded_from_.reset();
    world_.Barrier();
    supervisor_.Publish(v1::ArtifactEvent::TRACE, folder, step);
  }
  const int64_t left = NextTraceEnd(step) - step;
  if (!trace_ && left <= spec_.warmup_steps() + spec_.active_steps()) {
    trace_end_ = step + left;
    trace_.emplace(job_.device.gpu, spec_.with_stack());
  }
  if (trace_ && !recorded_from_ && left <= spec_.active_steps()) {
    trace_->Start();
    recorded_from_ = step;
  }
}

void Observer::Snapshot(int64_t step, const HeldMemory& held, bool alone) {
  const fs::path folder = Folder("snapshot", step);
  std::string table;
  std::vector<std::string> fields;
  for (const auto& [owner, bytes] : OwnersOf(held, device_.memory())) {
    table += fmt::format("{:>12}  {}\n", FormatBytes(bytes), owner);
    fields.push_back(fmt::format("\"{}\": {}", owner, bytes));
  }
  WriteTable(folder, table);
  WriteFileAtomically(FileOfRank(folder, "json"), fmt::format("{{{}}}\n", fmt::join(fields, ", ")));
  if (job_.device.gpu) WriteFileAtomically(FileOfRank(folder, "pickle"), device_.MemorySnapshot());
  if (!alone) world_.Barrier();
  supervisor_.Publish(v1::ArtifactEvent::SNAPSHOT, folder, step);
}

}  // namespace ft::train
