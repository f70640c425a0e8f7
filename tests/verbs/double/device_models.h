/* Models of the rdma-core providers: their limits, their pinned memory and their known bugs. */
#pragma once
#include "base/util.h"

#include <infiniband/verbs.h>

/* How a device assembles a message from the SGEs of a send. */
enum device_gather_mode {
    GATHER_CORRECT,
    GATHER_INLINE_STRIDE_16, /* copies each inline SGE 16 bytes after the start of the previous */
    GATHER_REPEATS_FIRST_SGE,
    GATHER_CORRUPTS_INLINE /* hypothetical: changes the last byte of every inline send */
};

struct device_model {
    const char *name;
    uint32_t vendor_id;
    bool infiniband;
    int gid_table_len;
    uint32_t max_inline; /* ibv_create_qp() fails for a larger max_inline_data */
    enum device_gather_mode gather_mode;
    bool ignores_inline;          /* reads an inline buffer asynchronously, by its lkey */
    bool keeps_stale_completions; /* completions of a destroyed queue pair stay in the CQ */
    bool refuses_foreign_gids;    /* the RTR transition fails for a GID of another namespace */
    bool refuses_posts_in_error;
    bool lacks_ud;
    int resize_error;    /* the result of ibv_resize_cq(), or 0 if it is supported */
    int solicited_error; /* the result of ibv_req_notify_cq() with solicited_only, or 0 */
    /* Return the bytes to pin. get_qp_bytes may raise `cap->max_inline_data`. */
    size_t (*get_qp_bytes)(struct ibv_qp_cap *cap);
    size_t (*get_cq_bytes)(size_t entries);
};

extern const struct device_model model_rxe, model_mlx5_roce, model_mlx5_infiniband, model_mlx5_ofed,
    model_bnxt_re, model_irdma, model_mana;

constexpr int DEVICE_MODEL_COUNT = 7;
extern const struct device_model *const device_models[DEVICE_MODEL_COUNT];

constexpr size_t MODEL_PAGE_BYTES = KIB(4);
size_t round_up_to_pages(size_t bytes);
