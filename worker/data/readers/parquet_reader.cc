#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>

#include <algorithm>

#include "worker/data/readers/arrow_result.h"
#include "worker/data/readers/reader.h"
#include "worker/data/readers/text_stream.h"

namespace ft::data {
namespace {

Value CellAt(const arrow::Array& array, int64_t row);

template <typename Array>
const Array& As(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

template <typename Array>
Value StringAt(const arrow::Array& array, int64_t row) {
  const std::string_view text = As<Array>(array).GetView(row);
  if (const std::string fault = EncodingFault(text); !fault.empty()) throw InputError("{}", fault);
  return text;
}

template <typename Array>
Value ListAt(const arrow::Array& array, int64_t row) {
  const auto& lists = As<Array>(array);
  List items(lists.value_length(row));
  for (size_t i = 0; i < items.size(); ++i) {
    items[i] = CellAt(*lists.values(), lists.value_offset(row) + i);
  }
  return items;
}

// A struct has the fields of all rows, so a null one was never written.
Value StructAt(const arrow::StructArray& structs, int64_t row) {
  Dict entries;
  for (int i = 0; i < structs.num_fields(); ++i) {
    const arrow::Array& field = *structs.field(i);
    if (field.IsValid(row))
      entries.emplace_back(structs.type()->field(i)->name(), CellAt(field, row));
  }
  return entries;
}

Value MapAt(const arrow::MapArray& maps, int64_t row) {
  Dict entries;
  for (int64_t i = maps.value_offset(row); i < maps.value_offset(row + 1); ++i) {
    entries.emplace_back(CellAt(*maps.keys(), i), CellAt(*maps.items(), i));
  }
  return entries;
}

Value CellAt(const arrow::Array& array, int64_t row) {
  using arrow::Type;
  if (array.IsNull(row)) return Value::Null();
  const auto printed = [&] { return array.GetScalar(row).ValueOrDie()->ToString(); };
  switch (array.type_id()) {
    case Type::STRING:
      return StringAt<arrow::StringArray>(array, row);
    case Type::LARGE_STRING:
      return StringAt<arrow::LargeStringArray>(array, row);
    case Type::STRING_VIEW:
      return StringAt<arrow::StringViewArray>(array, row);
    case Type::BINARY: {
      // Old writers store text so. Anything else, such as an image, is not ours to read.
      const std::string_view bytes = As<arrow::BinaryArray>(array).GetView(row);
      return IsUtf8(bytes) ? Value(bytes) : Value::Null();
    }
    case Type::BOOL:
      return Value::Bool(As<arrow::BooleanArray>(array).Value(row));
    case Type::INT8:
      return Value::Int(As<arrow::Int8Array>(array).Value(row));
    case Type::UINT8:
      return Value::Int(As<arrow::UInt8Array>(array).Value(row));
    case Type::INT16:
      return Value::Int(As<arrow::Int16Array>(array).Value(row));
    case Type::UINT16:
      return Value::Int(As<arrow::UInt16Array>(array).Value(row));
    case Type::INT32:
      return Value::Int(As<arrow::Int32Array>(array).Value(row));
    case Type::UINT32:
      return Value::Int(As<arrow::UInt32Array>(array).Value(row));
    case Type::INT64:
      return Value::Int(As<arrow::Int64Array>(array).Value(row));
    case Type::UINT64: {
      const auto number = static_cast<int64_t>(As<arrow::UInt64Array>(array).Value(row));
      return number < 0 ? Value::Digits(printed()) : Value::Int(number);
    }
    case Type::FLOAT:
      return Value::Float(As<arrow::FloatArray>(array).Value(row));
    case Type::DOUBLE:
      return Value::Float(As<arrow::DoubleArray>(array).Value(row));
    case Type::LIST:
      return ListAt<arrow::ListArray>(array, row);
    case Type::LARGE_LIST:
      return ListAt<arrow::LargeListArray>(array, row);
    case Type::FIXED_SIZE_LIST:
      return ListAt<arrow::FixedSizeListArray>(array, row);
    case Type::STRUCT:
      return StructAt(As<arrow::StructArray>(array), row);
    case Type::MAP:
      return MapAt(As<arrow::MapArray>(array), row);
    case Type::DICTIONARY: {
      const auto& codes = As<arrow::DictionaryArray>(array);
      return CellAt(*codes.dictionary(), codes.GetValueIndex(row));
    }
    case Type::EXTENSION:
      return CellAt(*As<arrow::ExtensionArray>(array).storage(), row);
    default:
      return Printable(printed());
  }
}

class ParquetReader : public RecordReader {
 public:
  explicit ParquetReader(const std::filesystem::path& path)
      : name_(path.string()), file_bytes_(std::filesystem::file_size(path)) {
    // Small buffers and batches: a row group can be larger than memory.
    parquet::ReaderProperties buffering;
    buffering.enable_buffered_stream();
    buffering.set_buffer_size(256 << 10);
    parquet::ArrowReaderProperties batching;
    batching.set_batch_size(64);
    batching.set_pre_buffer(false);

    parquet::arrow::FileReaderBuilder builder;
    CheckArrow(builder.OpenFile(name_, /*memory_map=*/false, buffering), name_);
    file_ = CheckArrow(builder.properties(batching)->Build(), name_);
    total_rows_ = file_->parquet_reader()->metadata()->num_rows();
    batches_ = CheckArrow(file_->GetRecordBatchReader(), name_);
  }

  std::optional<Record> Next() override {
    while (!batch_ || row_ == batch_->num_rows()) {
      CheckArrow(batches_->ReadNext(&batch_), name_);
      if (!batch_) return std::nullopt;
      row_ = 0;
    }
    Record record{.line = ++rows_read_};
    try {
      Dict cells;
      for (int i = 0; i < batch_->num_columns(); ++i) {
        cells.emplace_back(batch_->column_name(i), CellAt(*batch_->column(i), row_));
      }
      record.value = std::move(cells);
    } catch (const InputError& error) {
      record.error = error.what();
    }
    ++row_;
    return record;
  }

  int64_t bytes_read() const override {
    return static_cast<double>(rows_read_) / std::max<int64_t>(total_rows_, 1) * file_bytes_;
  }

 private:
  std::string name_;
  int64_t file_bytes_;
  int64_t total_rows_ = 0;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t row_ = 0;
  int64_t rows_read_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> OpenParquet(const std::filesystem::path& path) {
  return std::make_unique<ParquetReader>(path);
}

}  // namespace ft::data
