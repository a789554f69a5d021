add_subdirectory(twin)
