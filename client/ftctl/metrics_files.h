#pragma once

// A job's history in the formats of other tools. The columns are the fields of the events.

#include <string>
#include <vector>

#include "client/ftctl/history.h"

namespace ft::ftctl {

enum class MetricsTable { kSteps, kEvals };

// A header, then a line per event. `time` is in seconds since 1970.
std::vector<std::string> ToCsv(const History& history, MetricsTable table);

// A flat object per event, with the same columns.
std::vector<std::string> ToJsonLines(const History& history, MetricsTable table);

// The bytes of an event file, with the scalars train/FIELD and eval/FIELD.
std::string ToTensorBoard(const History& history);

}  // namespace ft::ftctl
