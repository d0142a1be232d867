find_package(GTest REQUIRED)

add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(worker/agent)
add_subdirectory(worker/hub)
add_subdirectory(worker/data)
add_subdirectory(worker/train)
