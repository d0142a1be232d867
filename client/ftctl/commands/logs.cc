#include <fmt/format.h>

#include "client/ftctl/command.h"
#include "proto/spec/spec.h"

namespace ft::ftctl {
namespace {

Text LogLine(const v1::Event& event) {
  const Text time(LocalTime(event.time()) + " ", Style::kDim);
  if (event.has_state()) {
    const std::string& message = event.state().message();
    return time + "state   " + StateText(event.state().state()) +
           Text::Paragraph(message.empty() ? "" : ": " + message);
  }
  const v1::LogEvent& log = event.log();
  const Style style = log.level() == v1::LogEvent::ERROR     ? Style::kRed
                      : log.level() == v1::LogEvent::WARNING ? Style::kYellow
                                                             : Style::kPlain;
  return time + Text(fmt::format("{:<8}", spec::Spelling(log.level())), style) +
         Text(fmt::format("attempt {} rank {}  ", log.attempt(), log.rank()), Style::kDim) +
         Text::Paragraph(log.message());
}

void RunLogs(Session& session, const Arguments& arguments) {
  const auto print = [&](const v1::Event& event) {
    if (event.has_log() || event.has_state()) session.Report(event, LogLine(event));
    return true;
  };
  session.client().Watch(arguments.job, print, {.follow = arguments.follow});
}

}  // namespace

Command LogsCommand() {
  return {.name = "logs",
          .summary = "Print the logs of every rank of a job, and its changes of state",
          .examples = {"JOB", "JOB --follow"},
          .parameters = {JobParameter(),
                         {"-f,--follow", &Arguments::follow, "Keep printing until the job ends"}},
          .run = RunLogs};
}

}  // namespace ft::ftctl
