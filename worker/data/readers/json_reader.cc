#include "common/errors.h"
#include "worker/data/readers/reader.h"
#include "worker/data/readers/text_stream.h"
#include "worker/data/value/json.h"
#include "worker/data/value/utf8.h"

namespace ft::data {
namespace {

// Finds where rows begin and end, and leaves parsing them to others. The layout comes from the
// content, since people put lines in .json files and arrays in .jsonl files.
class JsonReader : public RecordReader {
 public:
  explicit JsonReader(const std::filesystem::path& path) : stream_(path) {
    if (!SkipSpace()) return;
    const char first = stream_.window()[0];
    if (first == '[' && !StartsWithMessage()) {
      layout_ = Layout::kArray;
      stream_.Consume(1);
    } else if (const size_t end = LineEnd();
               TrimAscii(stream_.window().substr(0, end)).size() == 1) {
      layout_ = first == '{' || first == '[' ? Layout::kIndentedValues : Layout::kLines;
    }
  }

  std::optional<Record> Next() override {
    if (layout_ == Layout::kArray && !EnterElement()) return std::nullopt;
    if (!SkipSpace()) return std::nullopt;
    const size_t end = layout_ == Layout::kLines ? LineEnd() : std::max<size_t>(ValueEnd(0), 1);
    Record record{.line = stream_.line(), .json = std::string(stream_.window().substr(0, end))};
    stream_.Consume(end);
    return record;
  }

  int64_t bytes_read() const override { return stream_.bytes_read(); }

 private:
  enum class Layout : uint8_t { kLines, kArray, kIndentedValues };

  // False at the end of the file.
  bool SkipSpace() {
    do {
      stream_.Consume(stream_.window().find_first_not_of(" \t\n"));
    } while (stream_.window().empty() && stream_.Fill());
    return !stream_.window().empty();
  }

  size_t LineEnd() {
    for (size_t searched = 0;;) {
      const size_t end = stream_.window().find('\n', searched);
      if (end != std::string_view::npos) return end;
      searched = stream_.window().size();
      if (!stream_.Fill()) return searched;
    }
  }

  // The end of the value that starts at `position`, going by brackets and quotes alone.
  size_t ValueEnd(size_t position) {
    int64_t depth = 0;
    bool in_string = false;
    do {
      const std::string_view window = stream_.window();
      for (; position < window.size(); ++position) {
        const char byte = window[position];
        if (in_string) {
          if (byte == '\\') ++position;
          // No string spans lines, so a stray quote spoils no more than its own.
          in_string = byte != '"' && byte != '\n';
        } else if (byte == '"') {
          in_string = true;
        } else if (byte == '{' || byte == '[') {
          ++depth;
        } else if (byte == '}' || byte == ']') {
          if (--depth <= 0) return position + 1 + depth;
        } else if (byte == ',' && depth == 0) {
          return position;
        }
      }
    } while (stream_.Fill());
    return stream_.window().size();
  }

  // Whether the opening bracket belongs to a row that is a bare list of messages.
  bool StartsWithMessage() {
    const size_t end = ValueEnd(1);
    return LooksLikeMessage(TryParseJson(stream_.window().substr(1, end - 1)));
  }

  // Steps over the comma before an element. False after the last one.
  bool EnterElement() {
    const bool comma = SkipSpace() && stream_.window()[0] == ',';
    if (comma) stream_.Consume(1);
    if (!SkipSpace()) Fail("the file ends before its closing \"]\"; is it cut off?");
    if (stream_.window()[0] == ']') {
      stream_.Consume(1);
      if (SkipSpace()) Fail("there is more after the array's closing \"]\"");
      layout_ = Layout::kLines;
      return false;
    }
    if (std::exchange(has_elements_, true) && !comma) Fail("expected \",\" or \"]\" after a row");
    return true;
  }

  [[noreturn]] void Fail(std::string_view cause) const {
    throw InputError("{}:{}: {}", stream_.name(), stream_.line(), cause);
  }

  TextStream stream_;
  Layout layout_ = Layout::kLines;
  bool has_elements_ = false;
};

}  // namespace

std::unique_ptr<RecordReader> OpenJson(const std::filesystem::path& path) {
  return std::make_unique<JsonReader>(path);
}

}  // namespace ft::data
