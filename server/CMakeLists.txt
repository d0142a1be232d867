add_subdirectory(jobs)
add_subdirectory(scheduler)
add_subdirectory(fleet)
add_subdirectory(metrics)
