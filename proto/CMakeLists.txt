set(generated_dir ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
# The generated code alone, which clang-tidy needs without a build.
add_custom_target(ft_generated)

# Compiles ft/v1/<name>.proto for each name into one library, with gRPC stubs if GRPC is given.
function(ft_proto_library target)
  cmake_parse_arguments(arg "GRPC" "" "NAMES;DEPS" ${ARGN})
  set(sources)
  foreach(name ${arg_NAMES})
    set(stem ${generated_dir}/ft/v1/${name})
    set(outputs ${stem}.pb.cc ${stem}.pb.h)
    set(grpc_options)
    if(arg_GRPC)
      list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
      set(grpc_options --grpc_out=${generated_dir} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
    endif()
    add_custom_command(
      OUTPUT ${outputs}
      COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated_dir}
              ${grpc_options} ft/v1/${name}.proto
      DEPENDS ft/v1/${name}.proto)
    list(APPEND sources ${outputs})
  endforeach()
  add_custom_target(${target}_sources DEPENDS ${sources})
  add_dependencies(ft_generated ${target}_sources)
  add_library(${target} STATIC ${sources})
  add_dependencies(${target} ${target}_sources)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated_dir}>)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf ${arg_DEPS})
endfunction()

ft_proto_library(ft_proto NAMES rules spec event trainer)
ft_proto_library(ft_api GRPC NAMES jobs DEPS ft_proto PkgConfig::grpc)
