add_subdirectory(jobs)
add_subdirectory(scheduler)
add_subdirectory(fleet)
add_subdirectory(metrics)
add_subdirectory(rpc)

ft_program(ft-server SOURCES main.cc DEPS ft_daemon ft_service CLI11::CLI11)
