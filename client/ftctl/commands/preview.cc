#include "client/ftctl/command.h"

namespace ft::ftctl {
namespace {

void RunPreview(Session& session, const Arguments& arguments) {
  session.RequireSuccess(session.Follow(
      session.Submit({.kind = v1::JOB_KIND_PREVIEW, .preview_rows = arguments.rows})));
}

}  // namespace

Command PreviewCommand() {
  return {.name = "preview",
          .summary = "Show the first rows as the model will see them, supervised tokens marked",
          .examples = {"job.yaml", "job.yaml --rows 10 --set data.train_on=last_reply"},
          .parameters = {FileParameter(),
                         SetParameter(),
                         {"--rows", &Arguments::rows, "How many rows to show (3)", "N"}},
          .run = RunPreview};
}

}  // namespace ft::ftctl
