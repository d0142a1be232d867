#include <fmt/format.h>
#include <google/protobuf/reflection.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>
#include <yaml-cpp/emitter.h>

#include <map>

#include "proto/spec/fields.h"
#include "proto/spec/spec.h"

namespace ft::spec {
namespace {

void EmitAnyValue(YAML::Emitter& out, const google::protobuf::Value& value);

void EmitStruct(YAML::Emitter& out, const google::protobuf::Struct& values) {
  std::map<std::string, const google::protobuf::Value*> sorted;
  for (const auto& [name, value] : values.fields()) sorted[name] = &value;
  out << YAML::Flow << YAML::BeginMap;
  for (const auto& [name, value] : sorted) EmitAnyValue(out << name, *value);
  out << YAML::EndMap;
}

void EmitAnyValue(YAML::Emitter& out, const google::protobuf::Value& value) {
  if (value.has_struct_value()) {
    EmitStruct(out, value.struct_value());
  } else if (value.has_list_value()) {
    out << YAML::Flow << YAML::BeginSeq;
    for (const auto& item : value.list_value().values()) EmitAnyValue(out, item);
    out << YAML::EndSeq;
  } else if (value.has_string_value()) {
    out << YAML::DoubleQuoted << value.string_value();
  } else if (value.has_number_value()) {
    out << fmt::to_string(value.number_value());
  } else if (value.has_bool_value()) {
    out << value.bool_value();
  } else {
    out << YAML::Null;
  }
}

void EmitMap(YAML::Emitter& out, const Message& message, const Field& field) {
  std::map<std::string, std::string> sorted;
  for (const Message& entry :
       message.GetReflection()->GetRepeatedFieldRef<Message>(message, &field)) {
    sorted[ValueText(entry, *field.message_type()->map_key(), 0)] =
        ValueText(entry, *field.message_type()->map_value(), 0);
  }
  out << YAML::Flow << YAML::BeginMap;
  for (const auto& [name, value] : sorted) out << name << value;
  out << YAML::EndMap;
}

void EmitMessage(YAML::Emitter& out, const Message& message) {
  const auto& reflection = *message.GetReflection();
  std::vector<const Field*> fields;
  reflection.ListFields(message, &fields);
  if (fields.empty()) out << YAML::Flow;
  out << YAML::BeginMap;
  for (const Field* field : fields) {
    const bool is_message = field->message_type() != nullptr;
    out << field->name();
    if (field->is_map()) {
      EmitMap(out, message, *field);
    } else if (IsFreeForm(*field)) {
      EmitStruct(
          out, static_cast<const google::protobuf::Struct&>(reflection.GetMessage(message, field)));
    } else if (field->is_repeated()) {
      out << (is_message ? YAML::Block : YAML::Flow) << YAML::BeginSeq;
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        if (is_message) {
          EmitMessage(out, reflection.GetRepeatedMessage(message, field, i));
        } else {
          out << ValueText(message, *field, i);
        }
      }
      out << YAML::EndSeq;
    } else if (is_message) {
      EmitMessage(out, reflection.GetMessage(message, field));
    } else {
      out << ValueText(message, *field, 0);
    }
  }
  out << YAML::EndMap;
}

}  // namespace

std::string ToYaml(const v1::JobSpec& spec) {
  YAML::Emitter out;
  EmitMessage(out, spec);
  return fmt::format("{}\n", out.c_str());
}

std::string ToJson(const Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (!status.ok()) throw std::runtime_error("cannot write JSON: " + status.ToString());
  return json;
}

}  // namespace ft::spec
