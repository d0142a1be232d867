#include "common/home.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/environment.h"
#include "common/errors.h"

namespace ft {
namespace {

fs::path DefaultHomeFolder() {
  if (fs::path home = Environment("FT_HOME"); !home.empty()) return home;
  if (fs::path state = Environment("XDG_STATE_HOME"); state.is_absolute())
    return state / "finetuned";
  if (fs::path user = Environment("HOME"); !user.empty()) return user / ".local/state/finetuned";
  throw InputError("neither FT_HOME nor HOME is set, so there is nowhere to keep jobs");
}

}  // namespace

Home::Home(const fs::path& folder)
    : folder_(fs::weakly_canonical(fs::absolute(folder.empty() ? DefaultHomeFolder() : folder))) {
  if (fs::create_directories(folder_)) fs::permissions(folder_, fs::perms::owner_all);
  // Reaching the socket makes one the owner, so its folder is private even in an open home.
  const fs::path run = folder_ / "run";
  fs::create_directory(run);
  fs::permissions(run, fs::perms::owner_all);
  run_folder_ = OpenFile(run, O_PATH);
}

std::string Home::SocketPath() const {
  // A socket's path holds about 100 bytes, and gRPC reads it as a URI. This one is short and plain
  // wherever the folder is.
  return fmt::format("/proc/self/fd/{}/server.sock", run_folder_.get());
}

bool Home::Listening() const {
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  SocketPath().copy(address.sun_path, sizeof address.sun_path - 1);
  return connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace ft
