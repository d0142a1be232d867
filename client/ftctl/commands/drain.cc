#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunDrain(Session& session, const Arguments& arguments) {
  const v1::Worker worker = session.client().Drain(arguments.worker, arguments.undo);
  session.Report(worker, worker.name() + (worker.drained() ? "  drained" : "  in service"));
}

}  // namespace

Command DrainCommand() {
  return {.name = "drain",
          .summary = "Move the jobs off a worker and give it no more (admins)",
          .examples = {"gpu-node-3", "gpu-node-3 --undo"},
          .parameters = {{"WORKER", &Arguments::worker, "A worker's name, from `ftctl workers`"},
                         {"--undo", &Arguments::undo, "Put the worker back in service"}},
          .run = RunDrain};
}

}  // namespace ft::ftctl
