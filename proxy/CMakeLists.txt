# The layers, from the bottom up. tests/e2e/test_layers.py enforces which may use each other.
add_library(sidelane-core STATIC)
add_sources(sidelane-core base block_cache.c buffer.c cursor.c error.c file.c hash.c log.c queue.c
            random.c rate_limit.c resource_limits.c string_util.c)
add_sources(sidelane-core event blocking_pool.c loop.c loop_thread.c message_queue.c serial_queue.c
            syscall_timer.c thread_pool.c)
add_sources(sidelane-core net address.c address_map.c dns_lookup.c endpoint_map.c fd_limit.c
            fd_passing.c listener.c liveness.c memfd.c proc_tcp.c resolver.c sock_diag.c socket.c
            source_address.c)
add_sources(sidelane-core balance balancer.c ejection.c outlier_stats.c saved_targets.c
            sticky_state.c)
add_sources(sidelane-core mux frame.c frame_writer.c mux.c probe.c replay_log.c retry.c scheduler.c
            stream.c stream_pair.c window.c)
add_sources(sidelane-core crypto aead.c credentials.c identity.c tls.c validity.c)
add_sources(sidelane-core transport replay_memory.c self_test.c shm.c shm_bootstrap.c tcp.c
            transport.c)
add_sources(sidelane-core rdma/common pin_budget.c port.c qp_params.c)
add_sources(sidelane-core rdma/verbs cm.c cq_group.c device.c device_scan.c memory_region.c
            partition.c queue_pair.c send_queue.c)
add_sources(sidelane-core rdma/setup device_manager.c port_selector.c qp_admission.c qp_quota.c
            qp_setup.c)
add_sources(sidelane-core rdma/rc rc_credit.c rc_header.c rc_qp.c rc_send_buffer.c rc_sender.c
            rc_transport.c rc_write_buffer.c)
add_sources(sidelane-core rdma/ud congestion.c ud_flow.c ud_packet.c ud_qp.c ud_rx.c ud_transport.c
            ud_tx.c)
add_sources(sidelane-core rdma driver.c self_test.c)
add_sources(sidelane-core link active_path.c control_connection.c dormancy.c link.c outage.c path.c
            path_selection.c path_set.c phase.c receive.c report.c)
add_sources(sidelane-core peer/handshake acceptor.c handshake.c handshake_limiter.c hello.c)
add_sources(sidelane-core peer auth_state.c client_address.c dial_queue.c dialer.c dialer_set.c
            health_publisher.c host_history.c link_runner.c peer_manager.c peer_set.c peer_source.c)
add_sources(sidelane-core stream account.c idle_timer.c socket_conn.c stream_registry.c
            stream_report.c tcp_relay.c throttle.c)
add_sources(sidelane-core ring ring.c ring_capture.c ring_conn.c ring_control_listeners.c
            ring_control_server.c ring_notifier.c ring_quota.c ring_rendezvous.c ring_session.c
            ring_socket_info.c)
add_sources(sidelane-core http/session backend_monitor.c codec.c frame_reader.c frame_writer.c
            grpc.c header_list.c headers.c hpack_decoder.c hpack_encoder.c hpack_huffman.c
            hpack_table.c keepalive.c memory.c session.c stream.c stream_ids.c validator.c window.c)
add_sources(sidelane-core http call.c call_metadata.c from_link.c health_call.c to_link.c)
add_sources(sidelane-core config capture_rules.c config.c ini_parser.c options.c print.c units.c
            validate.c value.c variables.c)
add_sources(sidelane-core egress backend_names.c backend_set.c dial.c egress.c fallback_pool.c
            h2_pool.c h2_subpool.c pending_connect.c proxy_header.c)
add_sources(sidelane-core ingress captured_connect.c error_response.c h2_server.c ingress.c
            original_dst_cache.c route.c router.c)
add_sources(sidelane-core health health_checker.c health_monitor.c health_probe.c health_state.c)
add_sources(sidelane-core admin admin.c admin_limits.c counters.c drain_waiters.c json.c metrics.c
            query_string.c reply.c requester.c snapshot.c stream_page.c stream_query.c table.c)
add_sources(sidelane-core server/worker process_state.c socket_registry.c worker.c worker_config.c
            worker_pool.c worker_reload.c worker_report.c)
add_sources(sidelane-core server/restart handover.c predecessors.c restart_ipc.c restart_query.c
            saved_state.c service_manager.c state_transfer.c takeover.c)
add_sources(sidelane-core server heap_trimmer.c nft_fingerprint.c reloader.c server.c)
add_sources(sidelane-core cli admin_client.c capture.c check.c commands.c doctor.c elf_file.c
            exec.c library_path.c link_test.c preload.c program.c)

target_include_directories(sidelane-core PUBLIC . ${PROJECT_SOURCE_DIR})
target_compile_definitions(sidelane-core PUBLIC SIDELANE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sidelane-core PUBLIC Threads::Threads PkgConfig::EVENT PkgConfig::EVHTTP
                      PkgConfig::INIH PkgConfig::NGHTTP2 PkgConfig::OPENSSL PkgConfig::VERBS)

# musl's default thread stack is 128 KiB. This requests glibc's usual 8 MiB.
target_link_options(sidelane-core INTERFACE LINKER:-z,stack-size=0x800000)

file(RELATIVE_PATH library_from_program ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_PREFIX}/${SIDELANE_LIBRARY_DIR})
target_compile_definitions(sidelane-core PRIVATE
                           SIDELANE_LIBRARY_FROM_PROGRAM="${library_from_program}")

add_executable(sidelane cli/main.c)
target_link_libraries(sidelane PRIVATE sidelane-core)
set_target_properties(sidelane PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS sidelane)
