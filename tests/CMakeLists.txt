pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC)
add_sources(test_support unit/support allocations.c certificates.c check.c fake_conn.c
            h2_test_app.c mux_fixture.c name_filter.c prng.c ring_test_app.c transport_owner.c
            unix_socket.c virtual_clock.c)
target_include_directories(test_support PUBLIC unit)
target_link_libraries(test_support PUBLIC sidelane-core PkgConfig::CMOCKA)
target_link_options(test_support PUBLIC
                    LINKER:--undefined=__wrap_malloc,--undefined=apply_name_filter
                    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup)

# Object files, so that they replace libibverbs and the blocking pool at link time.
add_library(verbs_double OBJECT)
add_sources(verbs_double verbs/double calls.c completions.c datagrams.c device_models.c devices.c
            fabric.c fake_blocking_pool.c fiber.c hosts.c memory.c queue_pairs.c routes.c
            work_requests.c)
target_link_libraries(verbs_double PUBLIC test_support)
add_library(verbs_worker OBJECT verbs/clock.c verbs/worker.c)
target_link_libraries(verbs_worker PUBLIC test_support)

if(SIDELANE_FUZZ)
  add_custom_target(fuzzers)
  foreach(fuzzer control datagram elf frames headers hello hpack http2 ini rdma ring shm tcp)
    add_executable(fuzz_${fuzzer} fuzz/fuzz_${fuzzer}.c)
    target_link_libraries(fuzz_${fuzzer} PRIVATE test_support)
    target_link_options(fuzz_${fuzzer} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${fuzzer})
  endforeach()
  target_link_libraries(fuzz_rdma PRIVATE verbs_double)
  target_link_libraries(fuzz_datagram PRIVATE verbs_double verbs_worker)
endif()

if(NOT SIDELANE_TESTS)
  return()
endif()

add_subdirectory(preload)

function(add_unit_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

foreach(unit_test adaptive_poll aead backend_set balancer base blocking_pool call egress ejection
        fallback_pool h2_memory h2_session health_checker http_fields identity ingress keepalive
        liveness loop many_links mux peer_manager qp_quota reauth resolver resource_limits
        ring_conn ring_control_server ring_quota saved_state scheduler shm stream_list stream_pair
        tables tcp tcp_relay window_budgets)
  add_unit_test(test_${unit_test} unit/test_${unit_test}.c)
endforeach()

add_unit_test(test_sim sim/main.c sim/network.c sim/node.c sim/streams.c sim/fault_injection.c)
add_unit_test(test_sim_fairness sim/fairness.c sim/bottleneck.c sim/clients.c)

add_unit_test(test_verbs verbs/main.c verbs/verbs_fixture.c verbs/addresses.c verbs/failures.c
              verbs/resources.c verbs/traffic.c)

add_unit_test(test_verbs_scale verbs/fake_tcp.c)
add_sources(test_verbs_scale verbs/scale failures.c fault_injection.c main.c qp_quota.c scale.c
            ud_transport.c)
target_link_options(test_verbs_scale PRIVATE LINKER:--wrap=log_write)

add_unit_test(test_verbs_model verbs/fake_tcp.c)
add_sources(test_verbs_model verbs/model cpu.c main.c model_node.c)
foreach(charged memcpy memmove __memcpy_chk __memmove_chk __asan_memcpy __asan_memmove
                aead_encrypt aead_decrypt)
  target_link_options(test_verbs_model PRIVATE LINKER:--wrap=${charged})
endforeach()

foreach(name test_verbs test_verbs_scale test_verbs_model)
  target_link_libraries(${name} PRIVATE verbs_double verbs_worker)
endforeach()
