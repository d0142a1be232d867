# The end-to-end tests give this to ft-worker as FT_TRAINER.
add_executable(fake_trainer)
ft_configure(fake_trainer SOURCES fake_trainer.cc DEPS ft_common ft_proto)
set_target_properties(fake_trainer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Linked under the driver's name, so it is what dlopen finds even on a machine with GPUs.
add_library(fake_nvml SHARED fake_nvml.cc)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)

ft_test(agent_test SOURCES agent_test.cc DEPS ft_agent)
target_link_libraries(agent_test PRIVATE -Wl,--push-state,--no-as-needed fake_nvml -Wl,--pop-state)
set_property(TARGET agent_test APPEND PROPERTY INSTALL_RPATH ${CMAKE_CURRENT_BINARY_DIR})
