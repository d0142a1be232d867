# How this project declares its libraries, programs and tests.
#
#   ft_library(<name> [HOT] SOURCES <file>... DEPS <target>...)
#
# ft_program and ft_test take the same arguments. HOT marks code whose own loops matter.

function(ft_configure target)
  cmake_parse_arguments(arg "HOT" "" "SOURCES;DEPS" ${ARGN})
  target_sources(${target} PRIVATE ${arg_SOURCES})
  target_link_libraries(${target} PUBLIC ${arg_DEPS})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
  if(arg_HOT)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O3>)
  endif()
endfunction()

function(ft_library target)
  add_library(${target} STATIC)
  ft_configure(${target} ${ARGN})
endfunction()

function(ft_program target)
  add_executable(${target})
  ft_configure(${target} ${ARGN})
endfunction()

# A GoogleTest binary in build/tests/, with RapidCheck for properties.
function(ft_test target)
  add_executable(${target})
  ft_configure(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE GTest::gmock_main rapidcheck)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  set_tests_properties(${target} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 600)
endfunction()

# LibTorch's headers cost far more than the code that uses them, so these targets are always one
# translation unit. The prefix map lets another checkout reuse its object.
function(ft_always_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  target_compile_options(${target} PRIVATE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
endfunction()
