set(generated_dir ${PROJECT_BINARY_DIR}/generated CACHE INTERNAL "")
file(MAKE_DIRECTORY ${generated_dir})
# The generated code alone, which clang-tidy needs without a build.
add_custom_target(ft_generated)

# Compiles <name>.proto for each name into one library, with gRPC stubs if GRPC is given. The files
# are in proto/ft/v1, or in the project's FOLDER.
function(ft_proto_library target)
  cmake_parse_arguments(arg "GRPC" "FOLDER" "NAMES;DEPS" ${ARGN})
  set(root ${PROJECT_SOURCE_DIR})
  if(NOT arg_FOLDER)
    set(root ${PROJECT_SOURCE_DIR}/proto)
    set(arg_FOLDER ft/v1)
  endif()
  set(sources)
  foreach(name ${arg_NAMES})
    set(stem ${generated_dir}/${arg_FOLDER}/${name})
    set(outputs ${stem}.pb.cc ${stem}.pb.h)
    set(grpc_options)
    if(arg_GRPC)
      list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
      set(grpc_options --grpc_out=${generated_dir} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
    endif()
    add_custom_command(
      OUTPUT ${outputs}
      COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR}/proto -I${root} --cpp_out=${generated_dir}
              ${grpc_options} ${root}/${arg_FOLDER}/${name}.proto
      DEPENDS ${root}/${arg_FOLDER}/${name}.proto)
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
ft_proto_library(ft_fleet_api GRPC NAMES fleet DEPS ft_api)

add_subdirectory(rpc)
