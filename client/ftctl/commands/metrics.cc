#include <fmt/format.h>

#include "client/ftctl/command.h"
#include "client/ftctl/metrics_files.h"
#include "common/errors.h"
#include "common/files.h"

namespace ft::ftctl {
namespace {

void WriteTensorBoard(Session& session, const Arguments& arguments, const History& history) {
  const fs::path folder =
      arguments.output.empty() ? fs::path("runs") / arguments.job : fs::path(arguments.output);
  fs::create_directories(folder);
  // TensorBoard reads any file with "tfevents" in its name. Exporting again replaces this one.
  const fs::path file = folder / fmt::format("events.out.tfevents.{}", arguments.job);
  WriteFileAtomically(file, ToTensorBoard(history));
  session.console().Err(Labelled("view it", "tensorboard --logdir " + ShellWord(folder.string())));
}

void RunMetrics(Session& session, const Arguments& arguments) {
  if (arguments.json && !arguments.format.empty() && arguments.format != "json") {
    throw UsageError("--json and --format {} ask for different things", arguments.format);
  }
  const History history = session.ReadHistory(arguments.job);
  if (arguments.format == "tensorboard") return WriteTensorBoard(session, arguments, history);

  const bool json = arguments.json || arguments.format == "json";
  const MetricsTable table = arguments.eval ? MetricsTable::kEvals : MetricsTable::kSteps;
  const std::vector<std::string> lines = json ? ToJsonLines(history, table) : ToCsv(history, table);
  if (arguments.output.empty()) return session.console().Out(Lines(lines.begin(), lines.end()));
  if (fs::exists(arguments.output)) {
    throw UsageError("{} exists, and nothing is overwritten", arguments.output);
  }
  WriteFileAtomically(arguments.output, fmt::format("{}\n", fmt::join(lines, "\n")));
}

}  // namespace

Command MetricsCommand() {
  return {.name = "metrics",
          .summary = "Export a job's steps as CSV, JSON lines or a TensorBoard event file",
          .examples = {"JOB > steps.csv", "JOB --eval --json",
                       "JOB --format tensorboard -o runs/first"},
          .parameters = {JobParameter(),
                         {"--format",
                          &Arguments::format,
                          "The default is csv",
                          "FORMAT",
                          {"csv", "json", "tensorboard"}},
                         {"--eval", &Arguments::eval,
                          "The evaluations instead of the steps; TensorBoard gets both"},
                         {"-o,--output", &Arguments::output,
                          "A new file, or TensorBoard's folder (runs/JOB)", "PATH"}},
          .run = RunMetrics};
}

}  // namespace ft::ftctl
