#pragma once
#include "common/files.h"
#include "worker/data/columns.h"
#include "worker/data/dataset.h"
#include "worker/data/document.h"
#include "worker/data/token_ids.h"
#include "worker/data/value/json.h"

namespace ft::data {

// The job's tokenizer and template.
class TextModel {
 public:
  explicit TextModel(const DataRequest& request) : vocab_size_(request.vocab_size) {}
  std::string CacheKey() const { return {}; }
  int64_t vocab_size() const { return vocab_size_; }
  void WriteGeneratedFiles(const fs::path& /*folder*/) {}
  std::vector<fs::path> ResultFiles(const fs::path& /*folder*/) const { return {}; }

 private:
  int64_t vocab_size_;
};

class Encoder {
 public:
  Encoder(const DataRequest& request, TextModel& /*model*/) : request_(request) {}

  Document Encode(const Record& record, const Columns& columns) {
    Document document{.line = record.line, .error = record.error};
    if (!document.error.empty()) return document;
    try {
      const Fields fields =
          columns.Read(record.json.empty() ? record.value : ParseJson(record.json));
      if (fields.shape != Shape::kTokens) throw InputError("only rows of input_ids can be read");
      document.shape = fields.description;
      document.rows.push_back(ReadTokenIds(fields, request_.vocab_size));
    } catch (const InputError& error) {
      document.error = error.what();
    }
    return document;
  }

 private:
  const DataRequest& request_;
};

}  // namespace ft::data
