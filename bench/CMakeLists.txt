# The load generator and its backend, in one program. Built only on request.
add_executable(bench-load load/main.c load/backend.c load/bulk.c load/request_clients.c
                          load/histogram.c load/pattern.c)
target_link_libraries(bench-load PRIVATE sidelane-core)
set_target_properties(bench-load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
