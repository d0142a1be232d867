#pragma once

#include <fcntl.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "common/files.h"

namespace ft {

// A new, empty folder that goes when this object does.
class TempFolder {
 public:
  TempFolder() {
    std::string name = fs::temp_directory_path() / "ft-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) ThrowErrno(name);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  // Writes a file, and the folders above it, and returns its path.
  fs::path Write(const fs::path& name, std::string_view bytes) const {
    fs::path file = path_ / name;
    fs::create_directories(file.parent_path());
    WriteAt(OpenFile(file, O_WRONLY | O_CREAT | O_TRUNC), bytes, 0, file);
    return file;
  }

 private:
  fs::path path_;
};

}  // namespace ft
