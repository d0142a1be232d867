#include "common/hub_home.h"

#include <sstream>

#include "common/environment.h"
#include "common/files.h"
#include "common/text.h"

namespace ft {

fs::path HubHome() {
  const std::string cache = Environment("XDG_CACHE_HOME", Environment("HOME") + "/.cache");
  return ExpandHome(Environment("HF_HOME", cache + "/huggingface"));
}

std::string LocalHubToken() {
  std::string text = Environment("HF_TOKEN", Environment("HUGGING_FACE_HUB_TOKEN"));
  const fs::path file = ExpandHome(Environment("HF_TOKEN_PATH", HubHome() / "token"));
  std::error_code unreadable;
  if (text.empty() && fs::is_regular_file(file, unreadable)) text = ReadFile(file);
  std::string token;
  std::istringstream(text) >> token;
  return token;
}

bool IsHubVariable(const std::string& name) {
  return name.starts_with("HF_") || name.starts_with("HUGGING") || name == "XDG_CACHE_HOME" ||
         ToLower(name).ends_with("_proxy");
}

}  // namespace ft
