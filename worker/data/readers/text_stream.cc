#include "worker/data/readers/text_stream.h"

#include <zlib.h>

#include <algorithm>
#include <utility>

#include "common/errors.h"
#include "common/files.h"
#include "common/text.h"
#include "worker/data/readers/reader.h"
#include "worker/data/value/utf8.h"

namespace ft::data {

TextStream::TextStream(const fs::path& path)
    : name_(path.string()), file_(gzopen(path.c_str(), "rbe"), gzclose) {
  if (!file_) ThrowErrno(name_);
  Fill();
  if (window().starts_with("\xEF\xBB\xBF")) Consume(3);
  if (window().starts_with("\xFF\xFE") || window().starts_with("\xFE\xFF")) {
    throw InputError("{}: the file is UTF-16; save it as UTF-8", name_);
  }
}

bool TextStream::Fill() {
  constexpr int kBlockBytes = 256 << 10;
  buffer_.erase(0, std::exchange(consumed_, 0));
  const size_t kept = buffer_.size();
  if (kept > kMaxRecordBytes) {
    throw InputError("{}:{}: a row is longer than the limit of {}", name_, line_,
                     FormatBytes(kMaxRecordBytes));
  }
  buffer_.resize(kept + kBlockBytes);
  const int count = gzread(file_.get(), buffer_.data() + kept, kBlockBytes);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) ThrowErrno("cannot read " + name_);
  if (status != Z_OK) throw InputError("{}: the gzip data is damaged or cut off", name_);
  buffer_.resize(kept + count);
  NormalizeLineEnds(kept);
  return count > 0;
}

void TextStream::NormalizeLineEnds(size_t from) {
  if (!after_return_ && buffer_.find('\r', from) == std::string::npos) return;
  size_t size = from;
  for (size_t i = from; i < buffer_.size(); ++i) {
    const char byte = buffer_[i];
    if (byte != '\n' || !after_return_) buffer_[size++] = byte == '\r' ? '\n' : byte;
    after_return_ = byte == '\r';
  }
  buffer_.resize(size);
}

void TextStream::Consume(size_t bytes) {
  const std::string_view consumed = window().substr(0, bytes);
  line_ += std::count(consumed.begin(), consumed.end(), '\n');
  consumed_ += consumed.size();
}

int64_t TextStream::bytes_read() const { return gzoffset(file_.get()); }

std::string EncodingFault(std::string_view text) {
  const size_t position = FindInvalidUtf8(text);
  if (position == text.npos) return {};
  return fmt::format("the text is not UTF-8 near {}; save the file as UTF-8",
                     Quoted(text.substr(position - std::min<size_t>(position, 12), 24)));
}

}  // namespace ft::data
