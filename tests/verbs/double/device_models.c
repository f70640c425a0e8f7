/* Each comment names the source file in rdma-core or Linux. Where versions differ, the model has
 * the worst behaviour that a supported distribution ships. */
#include "device_models.h"

#include <errno.h>

constexpr int MELLANOX = 0x02c9;

static size_t align_size(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

size_t round_up_to_pages(size_t bytes)
{
    return align_size(bytes, MODEL_PAGE_BYTES);
}

/* rxe allocates its queues in kernel memory, which does not count as pinned. */
static size_t rxe_get_qp_bytes(struct ibv_qp_cap *cap)
{
    cap->max_inline_data = (uint32_t)max(cap->max_inline_data, 16 * (size_t)cap->max_send_sge);
    return 0;
}

static size_t rxe_get_cq_bytes(size_t)
{
    return 0;
}

/* providers/rxe/rxe.c: rxe_destroy_qp() does not touch the completion queue. */
const struct device_model model_rxe = {
    .name = "rxe",
    .vendor_id = 0xffffff,
    .gid_table_len = 1024,
    .max_inline = 512,
    .keeps_stale_completions = true,
    .get_qp_bytes = rxe_get_qp_bytes,
    .get_cq_bytes = rxe_get_cq_bytes,
};

/* providers/mlx5/verbs.c: mlx5_calc_sq_size(). Every WQE has space for a memory window bind. */
static size_t mlx5_get_qp_bytes(struct ibv_qp_cap *cap)
{
    const size_t overhead = 192;
    size_t body = max(16 * (size_t)cap->max_send_sge, align_size(4 + cap->max_inline_data, 16));
    size_t entry = align_size(overhead + body, 64);
    cap->max_inline_data = (uint32_t)(entry - overhead - 4);
    return round_up_to_pages(round_up_to_power_of_two(cap->max_send_wr * entry) +
                             round_up_to_power_of_two(cap->max_recv_wr) * 16 * cap->max_recv_sge);
}

/* Includes the page of doorbell records, which the queues of one context share. */
static size_t mlx5_get_cq_bytes(size_t entries)
{
    return round_up_to_pages(round_up_to_power_of_two(entries + 1) * 64) + MODEL_PAGE_BYTES;
}

#define MLX5                                                                                       \
    .vendor_id = MELLANOX, .max_inline = 828, .get_qp_bytes = mlx5_get_qp_bytes,                   \
    .get_cq_bytes = mlx5_get_cq_bytes

const struct device_model model_mlx5_roce = {.name = "mlx5 on RoCE", .gid_table_len = 255, MLX5};

const struct device_model model_mlx5_infiniband = {
    .name = "mlx5 on InfiniBand", .infiniband = true, .gid_table_len = 8, MLX5};

/* OFED's core/verbs.c: ib_resolve_eth_dmac() calls rdma_check_gid_user_access(). */
const struct device_model model_mlx5_ofed = {
    .name = "mlx5 with OFED", .gid_table_len = 255, .refuses_foreign_gids = true, MLX5};

/* providers/bnxt_re/verbs.c: 128-byte WQEs, 129 extra send WQEs, and a 16-byte record per send. */
static size_t bnxt_re_get_qp_bytes(struct ibv_qp_cap *cap)
{
    if (cap->max_inline_data > 0)
        cap->max_inline_data = 96;
    return round_up_to_pages(round_up_to_power_of_two(cap->max_send_wr + 129) * (128 + 16)) +
           round_up_to_pages(round_up_to_power_of_two(cap->max_recv_wr + 1) * 128);
}

static size_t bnxt_re_get_cq_bytes(size_t entries)
{
    return round_up_to_pages(round_up_to_power_of_two(entries + 1) * 32);
}

/* As in rdma-core 44: bnxt_re_build_sge(), and bnxt_re_resize_cq(), which is a stub. */
const struct device_model model_bnxt_re = {
    .name = "bnxt_re",
    .vendor_id = 0x14e4,
    .gid_table_len = 256,
    .max_inline = 96,
    .gather_mode = GATHER_INLINE_STRIDE_16,
    .resize_error = -ENOSYS,
    .get_qp_bytes = bnxt_re_get_qp_bytes,
    .get_cq_bytes = bnxt_re_get_cq_bytes,
};

/* providers/irdma/uk.c: irdma_get_wqe_shift() and irdma_get_sqdepth(), in quanta of 32 bytes. */
static size_t irdma_get_qp_bytes(struct ibv_qp_cap *cap)
{
    size_t quanta = 1;
    if (cap->max_send_sge > 1 || cap->max_inline_data > 8)
        quanta = cap->max_inline_data <= 39 ? 2 : 4;
    return round_up_to_pages(round_up_to_power_of_two(cap->max_send_wr * quanta + 258) * 32) +
           round_up_to_pages(round_up_to_power_of_two(cap->max_recv_wr + 1) * 32) +
           MODEL_PAGE_BYTES;
}

/* An E810 may need two entries for one completion. */
static size_t irdma_get_cq_bytes(size_t entries)
{
    return round_up_to_pages(2 * (entries + 1) * 32) + MODEL_PAGE_BYTES;
}

/* providers/irdma/user.h: IRDMA_MAX_INLINE_DATA_SIZE. */
const struct device_model model_irdma = {
    .name = "irdma",
    .vendor_id = 0x8086,
    .gid_table_len = 32,
    .max_inline = 101,
    .get_qp_bytes = irdma_get_qp_bytes,
    .get_cq_bytes = irdma_get_cq_bytes,
};

static size_t mana_get_queue_bytes(size_t entries, size_t entry_bytes)
{
    return round_up_to_pages(round_up_to_power_of_two(entries * align_size(entry_bytes, 32)));
}

/* providers/mana/qp.c: get_queue_size(). A queue pair has four queues and a rollback page. */
static size_t mana_get_qp_bytes(struct ibv_qp_cap *cap)
{
    return mana_get_queue_bytes(cap->max_send_wr, 48 + 16 * (size_t)cap->max_send_sge) +
           mana_get_queue_bytes(cap->max_send_wr, 16 + 16 * (size_t)cap->max_send_sge) +
           mana_get_queue_bytes(cap->max_recv_wr, 16 + 16 * (size_t)cap->max_recv_sge) +
           2 * MODEL_PAGE_BYTES;
}

static size_t mana_get_cq_bytes(size_t entries)
{
    return mana_get_queue_bytes(entries, 64);
}

/* providers/mana: gdma_write_sge() does not advance to the next SGE; wr.c ignores IBV_SEND_INLINE
 * and qp.c ignores max_inline_data; mana_arm_cq() rejects `solicited`; mana_ctx_ops has no
 * resize_cq; mana_create_qp() does not support UD. */
const struct device_model model_mana = {
    .name = "mana",
    .vendor_id = 0x1414,
    .gid_table_len = 16,
    .max_inline = UINT32_MAX,
    .gather_mode = GATHER_REPEATS_FIRST_SGE,
    .ignores_inline = true,
    .refuses_posts_in_error = true,
    .lacks_ud = true,
    .resize_error = EOPNOTSUPP,
    .solicited_error = -EOPNOTSUPP,
    .get_qp_bytes = mana_get_qp_bytes,
    .get_cq_bytes = mana_get_cq_bytes,
};

const struct device_model *const device_models[DEVICE_MODEL_COUNT] = {
    &model_rxe,   &model_mlx5_roce, &model_mlx5_infiniband, &model_mlx5_ofed, &model_bnxt_re,
    &model_irdma, &model_mana};
