# A sanitizer's runtime wraps the same calls as the library, and must be loaded before it.
foreach(kind COMPILE_OPTIONS LINK_OPTIONS)
  get_directory_property(options ${kind})
  list(FILTER options EXCLUDE REGEX "sanitize|FORTIFY")
  set_directory_properties(PROPERTIES ${kind} "${options}")
endforeach()

add_executable(preload-calls)
add_sources(preload-calls . aborted_calls.c blocking_calls.c caller_arrays.c case.c
            close_semantics.c descriptor_limit.c descriptors.c epoll.c io.c kernel_fallback.c
            no_proxy.c polling.c processes.c proxy_failure.c signals.c socket_pair.c
            symbol_lookup.c transfers.c unintercepted_calls.c wait_methods.c)
add_sources(preload-calls random delay_steps.c descriptor_steps.c io_calls.c io_steps.c model.c
            process_steps.c readiness_steps.c sequence.c signal_steps.c thread_steps.c transfer.c
            waiter.c)
target_sources(preload-calls PRIVATE ../unit/support/prng.c)
target_include_directories(preload-calls PRIVATE . ../unit ${PROJECT_SOURCE_DIR}/proxy)
target_compile_options(preload-calls PRIVATE -U_FORTIFY_SOURCE)
target_link_libraries(preload-calls PRIVATE Threads::Threads)
# Link-time optimisation loses the .symver that picks the old posix_spawn.
set_target_properties(preload-calls PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)

# The modules that symbol_lookup.c loads. The last lacks the C library's startup code.
add_library(preload-calls-libc MODULE modules/libc.c)
add_library(preload-calls-inline MODULE modules/inline.c)
add_library(preload-calls-bare MODULE modules/inline.c)
target_link_options(preload-calls-bare PRIVATE -nostartfiles)
set(modules preload-calls-libc preload-calls-inline preload-calls-bare)
set_target_properties(${modules} PROPERTIES PREFIX "")
add_dependencies(preload-calls ${modules})
