#include "server/fleet/cluster.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "common/text.h"
#include "server/jobs/refusal.h"

namespace ft::server {
namespace {

constexpr int kDefaultPageSize = 50;
constexpr int kMaxPageSize = 1000;

void TakeFromSpec(JobRecord& record, const v1::JobSpec& spec) {
  v1::Job& job = *record.mutable_job();
  job.set_name(spec.name());
  job.set_model(spec.model());
  job.set_gpus(job.kind() == v1::JOB_KIND_VERIFY ? 1 : spec.resources().gpus());
  record.set_priority(spec.resources().priority());
  record.set_max_retries(spec.resources().max_retries());
  record.set_time_limit_seconds(spec.resources().time_limit());
  record.set_kept_checkpoints(spec.checkpoint().keep());
}

void CheckResultIsUnchanged(const v1::JobSpec& before, const v1::JobSpec& after) {
  const google::protobuf::Descriptor& type = *v1::JobSpec::descriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = type.field(i);
    const std::string& key = field->name();
    if (key == "resources" || key == "sharding" || key == "checkpoint" || key == "profile")
      continue;
    if (!google::protobuf::util::MessageDifferencer().CompareWithFields(before, after, {field},
                                                                        {field})) {
      throw Refusal(grpc::INVALID_ARGUMENT,
                    "a resume cannot change {}; only resources, sharding, checkpoint and profile "
                    "leave the result alone",
                    key);
    }
  }
}

[[noreturn]] void RefuseInState(const JobRecord& record, std::string_view consequence) {
  const v1::Job& job = record.job();
  const std::string state = record.attempt().has_stop()
                                ? "still stopping"
                                : ToLower(v1::StateEvent::State_Name(job.state()));
  const bool past =
      job.state() == v1::StateEvent::SUCCEEDED || job.state() == v1::StateEvent::FAILED;
  throw Refusal(grpc::FAILED_PRECONDITION, "job {} {} {}, so {}", job.id(), past ? "has" : "is",
                state, consequence);
}

bool IsActive(State state) {
  return state == v1::StateEvent::QUEUED || state == v1::StateEvent::RUNNING;
}

}  // namespace

Cluster::Cluster(Context& context)
    : context_(context),
      table_(context),
      attempts_(context, table_),
      workers_(context, attempts_),
      dispatcher_(context, table_, attempts_, workers_) {}

JobPtr Cluster::Find(const Caller& caller, const std::string& id) const {
  JobPtr record = table_.Find(id);
  if (!record) {
    throw Refusal(grpc::NOT_FOUND, "there is no job \"{}\"; `ftctl list` shows the ids",
                  Printable(id.substr(0, 64)));
  }
  if (!caller.admin && record->job().user() != caller.user) {
    throw Refusal(grpc::PERMISSION_DENIED, "job {} belongs to another user", id);
  }
  return record;
}

v1::Job Cluster::Describe(const JobRecord& record) const {
  v1::Job job = record.job();
  if (record.attempt().has_stop()) {
    job.set_stopping(true);
    job.set_message(record.attempt().stop().message());
  }
  for (const Attempt::Rank& rank : record.attempt().ranks()) {
    v1::Placement& placement = *job.add_placements();
    placement.set_worker(rank.worker());
    placement.set_device(rank.device());
  }
  if (job.state() == v1::StateEvent::QUEUED) {
    const std::string& cause = record.requeue_cause();
    const std::string obstacle = dispatcher_.WhyWaiting(record);
    job.set_message(cause + (cause.empty() || obstacle.empty() ? "" : "; ") + obstacle);
  }
  return job;
}

v1::Job Cluster::Get(const Caller& caller, const std::string& id) const {
  v1::Job job = Describe(*Find(caller, id));
  *job.mutable_spec() = context_.store.Spec(id);
  return job;
}

void Cluster::Enqueue(const JobPtr& record, const std::optional<v1::HubAccess>& hub) {
  if (hub) context_.secrets.Save(record->job().id(), *hub);
  record->set_told_too_large(dispatcher_.IsTooLarge(*record));
  table_.Transition(record, v1::StateEvent::QUEUED, dispatcher_.WhyWaiting(*record));
}

v1::Job Cluster::Create(const Caller& caller, const Submission& submission) {
  if (const auto earlier = context_.store.FindRequest(caller.user, submission.request_id)) {
    return Get(caller, *earlier);
  }
  table_.CheckRoomInQueue(caller.user);
  table_.CheckUnclaimed(submission.output_dir);

  const auto record = std::make_shared<JobRecord>();
  v1::Job& job = *record->mutable_job();
  job.set_kind(submission.kind);
  job.set_user(caller.user);
  *job.mutable_create_time() = ToTimestamp(context_.now);
  TakeFromSpec(*record, submission.spec);
  if (!submission.validate_only) {
    job.set_id(submission.id);
    record->set_by_owner(caller.owner);
    *record->mutable_pins() = submission.pins;
    record->set_preview_rows(submission.preview_rows);
    record->set_export_merged(submission.export_merged);
    record->set_output_dir(submission.output_dir);
    record->set_ticket(table_.NextTicket());
    context_.store.AddJob(*record, submission.spec, submission.request_id);
    Enqueue(record, submission.hub);
  }
  v1::Job made = job;
  *made.mutable_spec() = submission.spec;
  return made;
}

v1::ListJobsResponse Cluster::List(const Caller& caller, const v1::ListJobsRequest& request) const {
  if (request.page_size() < 0) throw Refusal(grpc::INVALID_ARGUMENT, "page_size is negative");
  const int size =
      request.page_size() == 0 ? kDefaultPageSize : std::min(request.page_size(), kMaxPageSize);
  JobFilter filter{
      .user = caller.admin ? "" : caller.user, .state = request.state(), .limit = size + 1};
  if (const std::string& token = request.page_token(); !token.empty()) {
    const char* end = token.data() + token.size();
    if (std::from_chars(token.data(), end, filter.before).ptr != end) {
      throw Refusal(grpc::INVALID_ARGUMENT, "page_token is not one that ListJobs gave");
    }
  }
  const auto jobs = context_.store.ListJobs(filter);
  v1::ListJobsResponse page;
  for (const auto& [number, record] : jobs | std::views::take(size)) {
    *page.add_jobs() = Describe(*record);
  }
  if (std::ssize(jobs) > size) page.set_next_page_token(std::to_string(jobs[size - 1].first));
  return page;
}

v1::Job Cluster::Stop(const Caller& caller, const std::string& id, State next) {
  const JobPtr record = Find(caller, id);
  const State state = record->job().state();
  const std::string verb = ToLower(v1::StateEvent::State_Name(next));
  const std::string reason = caller.owner ? verb + " on request" : verb + " by " + caller.user;
  if (state == v1::StateEvent::RUNNING) {
    attempts_.Stop(*record, next, reason);
  } else if (state != next) {
    if (HasEnded(state)) RefuseInState(*record, "it cannot be " + verb);
    table_.Transition(record, next, reason);
  }
  return Get(caller, id);
}

v1::Job Cluster::Resume(const Caller& caller, const v1::ResumeJobRequest& request) {
  const JobPtr record = Find(caller, request.job());
  v1::Job& job = *record->mutable_job();
  if (IsActive(job.state()) || job.state() == v1::StateEvent::SUCCEEDED) {
    RefuseInState(*record, "it cannot be resumed");
  }
  table_.CheckRoomInQueue(job.user());
  if (request.has_spec()) {
    CheckResultIsUnchanged(context_.store.Spec(job.id()), request.spec());
    context_.store.SaveSpec(job.id(), request.spec());
    TakeFromSpec(*record, request.spec());
  }
  // It goes to the back of the line, or it would preempt all that started while it was away.
  record->set_ticket(table_.NextTicket());
  job.clear_retries();
  record->clear_faults_in_a_row();
  record->clear_ready_time();
  record->clear_run_seconds();
  record->clear_requeue_cause();
  // An admin's credentials are not lent to the job of someone else.
  const bool has_hub = request.has_hub() && caller.user == job.user();
  Enqueue(record, has_hub ? std::optional(request.hub()) : std::nullopt);
  v1::Job resumed = Get(caller, job.id());
  resumed.set_message(job.message());
  return resumed;
}

void Cluster::Delete(const Caller& caller, const std::string& id) {
  const JobPtr record = Find(caller, id);
  if (IsActive(record->job().state())) RefuseInState(*record, "cancel it before deleting it");
  table_.Remove(record);
}

v1::CaptureJobResponse Cluster::Capture(const Caller& caller,
                                        const v1::CaptureJobRequest& request) {
  const JobPtr record = Find(caller, request.job());
  if (request.kind() != v1::ArtifactEvent::TRACE && request.kind() != v1::ArtifactEvent::SNAPSHOT) {
    throw Refusal(grpc::INVALID_ARGUMENT, "kind must be TRACE or SNAPSHOT");
  }
  if (!record->has_attempt() || record->attempt().has_stop() ||
      record->job().kind() != v1::JOB_KIND_TRAIN) {
    RefuseInState(*record, "there is no training to capture");
  }
  attempts_.Capture(*record, request.kind());
  v1::CaptureJobResponse response;
  response.set_start_sequence(record->job().last_sequence() + 1);
  return response;
}

std::vector<v1::Artifact> Cluster::Artifacts(const Caller& caller, const std::string& id) const {
  return context_.store.Artifacts(Find(caller, id)->job().id());
}

v1::ListWorkersResponse Cluster::ListWorkers() const {
  v1::ListWorkersResponse response;
  for (const Workers::Member& member : workers_.members() | std::views::values) {
    *response.add_workers() = workers_.Describe(member);
  }
  return response;
}

v1::Worker Cluster::Drain(const v1::DrainWorkerRequest& request) {
  workers_.Drain(request.worker(), !request.undo());
  return workers_.Describe(workers_.members().at(request.worker()));
}

v1::ShutDownResponse Cluster::Close() {
  context_.closing = true;
  v1::ShutDownResponse response;
  for (const JobPtr& record : table_.running() | std::views::values) {
    attempts_.Stop(*record, v1::StateEvent::QUEUED, "the service was stopped");
    if (HoldsDevices(*record)) response.add_stopped_jobs(record->job().id());
  }
  return response;
}

Census Cluster::TakeCensus() const {
  Census census{.now = context_.now, .totals = context_.totals};
  std::set<std::string_view> seen;
  const auto count = [&](const JobPtr& record) {
    if (HoldsDevices(*record) && seen.insert(record->job().id()).second) {
      census.jobs.push_back(*record);
    }
  };
  std::ranges::for_each(table_.running() | std::views::values, count);
  std::ranges::for_each(table_.just_ended() | std::views::reverse, count);
  const v1::ListWorkersResponse workers = ListWorkers();
  census.workers.assign(workers.workers().begin(), workers.workers().end());
  census.queued_jobs = std::ssize(table_.queue());
  for (const QueuedJob& job : table_.queue()) {
    census.longest_wait_seconds = std::max(census.longest_wait_seconds,
                                           context_.now - table_.Queued(job.place)->queued_time());
  }
  return census;
}

void Cluster::Tick(double seconds) {
  workers_.Age(seconds);
  attempts_.EnforceTimeLimits();
  table_.Expire();
  if (!table_.queue().empty() || !table_.queued_errands().empty()) context_.reschedule = true;
}

}  // namespace ft::server
