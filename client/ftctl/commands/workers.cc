#include "client/ftctl/command.h"
#include "common/text.h"

namespace ft::ftctl {
namespace {

void RunWorkers(Session& session, const Arguments& arguments) {
  std::vector<std::vector<Text>> rows = {
      Heading({"WORKER", "STATE", "DEVICE", "MODEL", "MEMORY", "JOB"})};
  for (const v1::Worker& worker : session.client().Workers()) {
    if (arguments.json) session.PrintJson(worker);
    const Text state = !worker.connected() ? Text("lost", Style::kRed)
                       : worker.drained()  ? Text("drained", Style::kYellow)
                                           : Text("ready", Style::kGreen);
    for (const v1::Device& device : worker.devices()) {
      rows.push_back({worker.name(), state, device.name(), device.model(),
                      FormatBytes(device.memory_bytes()), device.job()});
    }
  }
  if (!arguments.json) session.console().Out(Table(rows));
}

}  // namespace

Command WorkersCommand() {
  return {.name = "workers",
          .summary = "List the devices, and the job on each",
          .examples = {""},
          .run = RunWorkers};
}

}  // namespace ft::ftctl
