// Preloaded into ft-trainer, makes the sync of a result's folder take seven seconds.

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>

extern "C" int fsync(int fd) {
  const std::filesystem::path link = "/proc/self/fd/" + std::to_string(fd);
  if (std::string(program_invocation_short_name) == "ft-trainer" &&
      std::filesystem::read_symlink(link).filename() == "result") {
    [[maybe_unused]] static const unsigned kOnce = sleep(7);
  }
  return static_cast<int>(syscall(SYS_fsync, fd));
}
