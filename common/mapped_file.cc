#include "common/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/errors.h"
#include "common/files.h"

namespace ft {

MappedFile::MappedFile(const fs::path& path) {
  // O_NONBLOCK, so that a named pipe is refused below instead of hanging here.
  const Descriptor file = OpenFile(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (fstat(file.get(), &status) != 0) ThrowErrno(path.string());
  if (!S_ISREG(status.st_mode)) throw InputError("{}: not a regular file", path.string());
  size_ = status.st_size;
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) ThrowErrno("cannot map " + path.string());
  data_.reset(static_cast<char*>(address), [size = size_](char* data) { munmap(data, size); });
}

}  // namespace ft
