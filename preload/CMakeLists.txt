# The library is loaded into arbitrary programs, so it may need nothing but the C library.
# That rules out a sanitizer's runtime: such builds trap on undefined behaviour instead.
foreach(kind COMPILE_OPTIONS LINK_OPTIONS)
  get_directory_property(options ${kind})
  list(FILTER options EXCLUDE REGEX "sanitize|FORTIFY")
  set_directory_properties(PROPERTIES ${kind} "${options}")
endforeach()
add_compile_options(-U_FORTIFY_SOURCE -fno-plt)
if(SIDELANE_SANITIZE)
  add_compile_options(-fsanitize=undefined -fsanitize-undefined-trap-on-error)
endif()

add_library(sidelane-preload MODULE)
add_sources(sidelane-preload base elf_object.c fd_placement.c internal_fd.c lock.c memory.c
            process.c real.c signal_deferral.c sock_diag.c spare_fd.c wait_scope.c yield_spin.c)
add_sources(sidelane-preload ring app_notifier.c app_ring.c ring_control_client.c sockaddr.c)
add_sources(sidelane-preload scan coverage.c instruction_arm64.c instruction_x86_64.c
            syscall_site.c)
add_sources(sidelane-preload socket attach.c capture.c capture_ranges.c descriptor.c
            destination_record.c early_connect.c epoll_set.c fd_reclaim.c io_call.c poll_wait.c
            socket_holders.c socket_options.c socket_owner.c socket_transfer.c tracked_socket.c)
add_sources(sidelane-preload intercept redirect.c sanitizer_options.c wrap_epoll.c wrap_fork.c
            wrap_io.c wrap_loader.c wrap_open.c wrap_poll.c wrap_process.c wrap_signal.c
            wrap_socket.c wrap_syscall.c)
target_include_directories(sidelane-preload PRIVATE . ${PROJECT_SOURCE_DIR})
target_link_options(sidelane-preload PRIVATE LINKER:--no-undefined,-Bsymbolic-functions)
set_target_properties(sidelane-preload PROPERTIES C_VISIBILITY_PRESET hidden
                                                  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(HAVE_GLIBC AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(intercept/wrap_process.c PROPERTIES
                              COMPILE_DEFINITIONS SPAWN_HAS_OLD_VERSION COMPILE_OPTIONS -fno-lto)
  target_link_options(sidelane-preload PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/versions.map)
endif()

# Whatever builds the program builds what `sidelane exec` loads.
add_dependencies(sidelane sidelane-preload)
install(TARGETS sidelane-preload DESTINATION ${SIDELANE_LIBRARY_DIR})
