#pragma once

#include <optional>

#include "worker/observe/trace.h"
#include "worker/train/engine.h"

namespace ft::train {

// Takes traces and memory snapshots, on the job's `profile` schedule and on request. Every rank
// makes the same calls.
class Observer {
 public:
  Observer(Supervisor& supervisor, const Job& job, ops::Device& device, weights::World& world);

  // Traces the steps that follow `step`, unless a trace is under way.
  void RequestTrace(int64_t step);

  // Whether there is something to do after `step`, for which the device must first be idle.
  bool Due(int64_t step) const;
  // `step` is 0 once the model is loaded.
  void AfterStep(int64_t step, const HeldMemory& held);

  // With `alone`, this rank does not wait for the others, which may be stuck in a collective.
  void Snapshot(int64_t step, const HeldMemory& held, bool alone);

 private:
  int64_t NextTraceEnd(int64_t step) const;
  bool SnapshotDue(int64_t step) const;
  fs::path Folder(std::string_view kind, int64_t step);
  fs::path FileOfRank(const fs::path& folder, std::string_view extension) const;
  void WriteTable(const fs::path& folder, const std::string& table) const;

  Supervisor& supervisor_;
  const Job& job_;
  const v1::ProfileSpec& spec_;
  ops::Device& device_;
  weights::World& world_;

  // The step that the coming or running trace ends with, or 0.
  int64_t trace_end_ = 0;
  // The step before its first recorded one, once that has come.
  std::optional<int64_t> recorded_from_;
  std::optional<observe::Trace> trace_;
  int64_t folders_ = 0;
};

}  // namespace ft::train
