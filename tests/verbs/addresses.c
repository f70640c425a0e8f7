/* Tests the selection of device, GID, P_Key and MTU, and the address attributes of the peer. */
#include "groups.h"
#include "rdma/self_test.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr int WIDTH_1X = 1;
constexpr int SPEED_100_GBIT = 128;

static bool step_fabric(struct loop_poller *)
{
    return fake_run_step();
}

static bool refuse_to_sleep(struct loop_poller *)
{
    return false;
}

static struct rdma_self_test_result self_test_result;

/* The self-test runs the event loop itself, as in doctor, so a poller steps the fabric. */
static bool run_self_test(struct verbs_worker *worker, struct error *err)
{
    struct loop_poller poller = {.poll = step_fabric, .arm = refuse_to_sleep};
    verbs_worker_enter(worker);
    fake_on_worker = false;
    loop_add_poller(&worker->loop, &poller);
    bool passed =
        rdma_run_self_test(&worker->loop, &worker->settings, MIB(8), &self_test_result, err);
    list_remove(&poller.node);
    return passed;
}

/* Opens `link_count` links. Returns a mask in which bit N is set if one of them uses fakeN. */
static unsigned get_selected_devices(const struct fake_host *host, size_t link_count)
{
    unsigned device_mask = 0;
    for (size_t i = 0; i < link_count; i++)
        assert_true(fixture_connect(&fixture.pairs[i]));
    for (int i = 0; i < host->device_count; i++)
        device_mask |= (unsigned)(host->devices[i].queue_pairs > 0) << i;
    return device_mask;
}

static void gid_is_reselected_and_never_v1_or_link_local(void **)
{
    struct fake_device *device = &local_host->devices[0];
    assert_true(fixture_connect(pair));
    assert_int_equal(local_host->last_rtr_attr.ah_attr.grh.sgid_index, 3);
    fixture_disconnect(pair);

    device->gids[3] = (struct fake_gid){};
    fake_raise_event(device, IBV_EVENT_GID_CHANGE);
    fixture_advance_ms(0);
    assert_false(fixture_connect(pair));
    assert_contains(initiator->failure.text, "no usable GID on fake0");
    fixture_disconnect(pair);

    fake_set_gid(device, 4, IBV_GID_TYPE_ROCE_V2, "::ffff:10.9.9.9")->foreign = true;
    fake_set_gid(device, 6, IBV_GID_TYPE_ROCE_V2, "::ffff:10.8.8.8");
    fake_raise_event(device, IBV_EVENT_GID_CHANGE);
    fixture_advance_ms(0);
    assert_true(fixture_connect(pair));
    assert_int_equal(local_host->last_rtr_attr.ah_attr.grh.sgid_index, 6);
}

static void pod_without_gid_uses_node_gid(void **)
{
    local_host->devices[0].gids[3].foreign = remote_host->devices[0].gids[3].foreign = true;
    assert_true(fixture_connect(pair));
}

static void own_gid_is_preferred_to_foreign_gid_in_peer_subnet(void **)
{
    fixture_start(1, &model_mlx5_ofed, 1);
    remote_host->devices[0].gids[3].foreign = true;
    fake_set_gid(&remote_host->devices[0], 5, IBV_GID_TYPE_ROCE_V2, "::ffff:10.7.7.7");
    assert_true(fixture_connect(pair));
    assert_int_equal(remote_host->last_rtr_attr.ah_attr.grh.sgid_index, 5);
}

static void ofed_foreign_gid_error_is_reported_by_link_and_self_test(void **)
{
    struct error err;
    fixture_start(1, &model_mlx5_ofed, 1);
    local_host->devices[0].gids[3].foreign = true;
    assert_false(fixture_connect(pair));
    assert_contains(initiator->failure.text, "namespace");
    fixture_disconnect(pair);

    assert_false(run_self_test(initiator->worker, &err));
    assert_contains(err.text, "namespace");
    assert_true(run_self_test(responder->worker, &err));
}

static void infiniband_is_addressed_by_lid(void **)
{
    fixture_start(1, &model_mlx5_infiniband, 1);
    assert_true(fixture_connect(pair));
    assert_true(fixture_transfer(pair, 100000, 100));
    assert_int_equal(local_host->last_rtr_attr.ah_attr.dlid, remote_host->devices[0].port.lid);
    assert_false(local_host->last_rtr_attr.ah_attr.is_global);
}

static void infiniband_has_a_grh_if_either_port_requires_one(void **)
{
    for (size_t side = 0; side < FAKE_HOSTS; side++) {
        fixture_start(1, &model_mlx5_infiniband, 1);
        fake.hosts[side].devices[0].port.flags = IBV_QPF_GRH_REQUIRED;
        assert_true(fixture_connect(pair));
        assert_true(fixture_transfer(pair, 100, 100));
    }
}

static void infiniband_has_a_grh_between_subnets(void **)
{
    fixture_start(1, &model_mlx5_infiniband, 1);
    fake_set_gid(&remote_host->devices[0], 0, IBV_GID_TYPE_IB, "fec0:0:0:2::2");
    assert_true(fixture_connect(pair));
    assert_true(fixture_transfer(pair, 100, 100));
}

static void set_pkeys(struct fake_host *host, const uint16_t pkeys[FAKE_PKEYS])
{
    memcpy(host->devices[0].pkeys, pkeys, sizeof host->devices[0].pkeys);
}

static void first_full_member_pkey_is_selected_and_matched_by_value(void **)
{
    fixture_start(1, &model_mlx5_infiniband, 1);
    set_pkeys(local_host, (uint16_t[FAKE_PKEYS]){0x7fff, 0x8012, 0x8034});
    set_pkeys(remote_host, (uint16_t[FAKE_PKEYS]){0x7fff, 0x8034, 0, 0x8012});
    assert_true(fixture_connect(pair));
    assert_int_equal(local_host->last_init_attr.pkey_index, 1);
    assert_int_equal(remote_host->last_init_attr.pkey_index, 3);
}

static void limited_member_pkey_connects_on_either_side(void **)
{
    for (size_t side = 0; side < FAKE_HOSTS; side++) {
        fixture_start(1, &model_mlx5_infiniband, 1);
        set_pkeys(&fake.hosts[side], (uint16_t[FAKE_PKEYS]){0, 0x0012});
        set_pkeys(&fake.hosts[1 - side], (uint16_t[FAKE_PKEYS]){0x7fff, 0, 0x8012});
        assert_true(fixture_connect(pair));
    }
}

static void pkey_falls_back_to_index_0(void **)
{
    fixture_start(1, &model_mlx5_infiniband, 1);
    set_pkeys(local_host, (uint16_t[FAKE_PKEYS]){0x7fff, 0x8012});
    set_pkeys(remote_host, (uint16_t[FAKE_PKEYS]){0xffff});
    assert_true(fixture_connect(pair));
    assert_true(fixture_transfer(pair, 100, 100));
}

static void smaller_mtu_is_used_and_connect_fails_if_network_drops_it(void **)
{
    remote_host->devices[0].port.active_mtu = IBV_MTU_2048;
    assert_true(fixture_connect(pair));
    assert_int_equal(local_host->last_rtr_attr.path_mtu, IBV_MTU_2048);
    fixture_disconnect(pair);
    fake.network_mtu = 1024;
    assert_false(fixture_connect(pair));
    assert_false(initiator->ready);
    assert_contains(initiator->failure.text, "a send failed");
}

/* irdma reports an active MTU of 4096 on a 4096-byte interface, which leaves out the headers. */
static void mtu_is_lowered_after_a_probe_that_fails(void **)
{
    fixture_start(1, &model_irdma, 1);
    fake.network_mtu = 4000;
    assert_in_range(fixture_connect_with_retries(pair), 0, 2);
    assert_true(fixture_transfer(pair, MIB(1), MIB(1)));
}

static void traffic_class_and_retries_apply_both_ways(void **)
{
    responder->worker->settings.dscp = 26;
    responder->worker->settings.service_level = 3;
    responder->worker->settings.ack_timeout_us = 1000000;
    initiator->worker->settings.retries = 2;
    assert_true(fixture_connect(pair));
    for (const struct fake_host *host = fake.hosts; host < fake.hosts + FAKE_HOSTS; host++) {
        assert_int_equal(host->last_rtr_attr.ah_attr.grh.traffic_class, 26 << 2);
        assert_int_equal(host->last_rtr_attr.ah_attr.sl, 3);
        assert_int_equal(host->last_rts_attr.timeout, 18);
        assert_int_equal(host->last_rts_attr.retry_cnt, 7);
    }
}

/* The links stay open, so least-loaded selection alone would always pick the failed port. */
static void working_port_is_preferred_to_failed_port_on_either_side(void **)
{
    for (enum fake_fault fault = FAKE_DROPS_PACKETS; fault <= FAKE_REFUSES_QUEUE_PAIRS; fault++) {
        for (size_t index = 0; index < 4; index++) {
            fixture_start(1, &model_mlx5_roce, 2);
            fake.hosts[index / 2].devices[index % 2].fault = fault;
            size_t failures = 0;
            for (size_t i = 0; i < 8; i++)
                failures += fixture_connect_with_retries(&fixture.pairs[i]);
            assert_in_range(failures, 0, 3);
        }
    }
}

static void failed_rail_is_avoided(void **)
{
    for (int dead = 0; dead < 2; dead++) {
        fixture_start(1, &model_mlx5_roce, 2);
        local_host->devices[dead].fault = remote_host->devices[dead].fault = FAKE_DROPS_PACKETS;
        for (int link = 0; link < 3; link++) {
            assert_in_range(fixture_connect_with_retries(pair), 0, 1);
            fixture_disconnect(pair);
        }
    }
}

static void self_test_retries_and_reports_first_failure(void **)
{
    struct error err;
    size_t first_attempt_failures = 0;
    assert_true(run_self_test(initiator->worker, &err));
    assert_string_equal(self_test_result.first_attempt_failure.text, "");
    size_t pinned_bytes = self_test_result.pinned_bytes;
    for (int broken = 0; broken < 2; broken++) {
        fixture_start(1, &model_mlx5_roce, 2);
        local_host->devices[broken].fault = FAKE_REFUSES_QUEUE_PAIRS;
        assert_true(run_self_test(initiator->worker, &err));
        assert_string_equal(self_test_result.device.device,
                            local_host->devices[1 - broken].device.name);
        assert_int_equal(self_test_result.pinned_bytes, pinned_bytes);
        first_attempt_failures += strstr(self_test_result.first_attempt_failure.text,
                                         local_host->devices[broken].device.name) != nullptr;
    }
    assert_int_equal(first_attempt_failures, 1);

    fixture_start(1, &model_irdma, 1);
    fake.network_mtu = 4000;
    assert_true(run_self_test(initiator->worker, &err));
    assert_int_equal(self_test_result.device.mtu_bytes, 2048);
    assert_contains(self_test_result.first_attempt_failure.text, "MTU");
}

static void links_spread_over_equal_devices_with_matching_rails(void **)
{
    fixture_start(1, &model_mlx5_roce, 2);
    assert_int_equal(get_selected_devices(local_host, 4), 3);
    assert_int_equal(local_host->devices[0].queue_pairs, remote_host->devices[0].queue_pairs);
}

/* Puts `device` on this thread's NUMA node. The mkdtemp() template `directory` is its sysfs. */
static void set_numa_local(struct fake_device *device, char *directory)
{
    char path[64];
    cpu_set_t current_cpu = {};
    unsigned cpu = 0;
    unsigned node = 0;
    assert_int_equal(syscall(SYS_getcpu, &cpu, &node, nullptr), 0);
    CPU_SET(cpu, &current_cpu);
    assert_int_equal(sched_setaffinity(0, sizeof current_cpu, &current_cpu), 0);
    assert_non_null(mkdtemp(directory));
    snprintf(device->device.ibdev_path, IBV_SYSFS_PATH_MAX, "%s", directory);
    snprintf(path, sizeof path, "%s/device", directory);
    assert_int_equal(symlink(".", path), 0);
    write_file(directory, "numa_node", "%u\n", node);
}

static unsigned get_selected_devices_with_numa(int numa_local_index)
{
    char directory[] = "/tmp/sidelane-numa-XXXXXX";
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    set_numa_local(&local_host->devices[numa_local_index], directory);
    unsigned device_mask = get_selected_devices(local_host, 4);
    remove_directory(directory);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    return device_mask;
}

static void numa_local_device_is_preferred(void **)
{
    fixture_start(1, &model_mlx5_roce, 2);
    assert_int_equal(get_selected_devices_with_numa(1), 2);
}

static void faster_device_is_preferred_to_numa_local_device(void **)
{
    fixture_start(1, &model_mlx5_roce, 2);
    local_host->devices[0].port.active_speed = SPEED_100_GBIT;
    local_host->devices[1].port.active_width = WIDTH_1X;
    assert_int_equal(get_selected_devices_with_numa(1), 1);
}

static void device_setting_accepts_a_list(void **)
{
    struct rdma_settings *settings = &initiator->worker->settings;
    fixture_start(1, &model_mlx5_roce, 4);
    snprintf(settings->device, sizeof settings->device, "fake1, fake3");
    assert_int_equal(get_selected_devices(local_host, 6), 2 | 8);
}

int run_address_tests(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(gid_is_reselected_and_never_v1_or_link_local),
        fixture_test(pod_without_gid_uses_node_gid),
        fixture_test(own_gid_is_preferred_to_foreign_gid_in_peer_subnet),
        fixture_test(ofed_foreign_gid_error_is_reported_by_link_and_self_test),
        fixture_test(infiniband_is_addressed_by_lid),
        fixture_test(infiniband_has_a_grh_if_either_port_requires_one),
        fixture_test(infiniband_has_a_grh_between_subnets),
        fixture_test(first_full_member_pkey_is_selected_and_matched_by_value),
        fixture_test(limited_member_pkey_connects_on_either_side),
        fixture_test(pkey_falls_back_to_index_0),
        fixture_test(smaller_mtu_is_used_and_connect_fails_if_network_drops_it),
        fixture_test(mtu_is_lowered_after_a_probe_that_fails),
        fixture_test(traffic_class_and_retries_apply_both_ways),
        fixture_test(working_port_is_preferred_to_failed_port_on_either_side),
        fixture_test(failed_rail_is_avoided),
        fixture_test(self_test_retries_and_reports_first_failure),
        fixture_test(links_spread_over_equal_devices_with_matching_rails),
        fixture_test(numa_local_device_is_preferred),
        fixture_test(faster_device_is_preferred_to_numa_local_device),
        fixture_test(device_setting_accepts_a_list),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
