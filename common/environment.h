#pragma once

#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

namespace ft {

// The variable's value, or `fallback` if it is unset or empty.
inline std::string Environment(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// Puts HOME in place of a leading "~", which only a shell would have done.
inline std::string ExpandHome(const std::string& path) {
  const bool in_home = path == "~" || path.starts_with("~/");
  return in_home ? Environment("HOME", "~") + path.substr(1) : path;
}

// The cores that this process may run on.
inline int CoreCount() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
  return CPU_COUNT(&cores);
}

}  // namespace ft
