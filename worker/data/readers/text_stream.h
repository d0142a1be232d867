#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct gzFile_s;

namespace ft::data {

// A text file as a sliding window of bytes: unzipped, without a BOM, and with "\n" line ends.
class TextStream {
 public:
  explicit TextStream(const std::filesystem::path& path);

  // What has been read and not yet consumed. Valid until the next Fill.
  std::string_view window() const { return std::string_view(buffer_).substr(consumed_); }
  // Lengthens the window. False at the end of the file.
  bool Fill();
  void Consume(size_t bytes);

  // The line on which the window starts, from 1.
  int64_t line() const { return line_; }
  int64_t bytes_read() const;
  const std::string& name() const { return name_; }

 private:
  void NormalizeLineEnds(size_t from);

  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::string buffer_;
  size_t consumed_ = 0;
  int64_t line_ = 1;
  bool after_return_ = false;
};

// Why `text` cannot be used, or empty if it is UTF-8.
std::string EncodingFault(std::string_view text);

}  // namespace ft::data
