#include "model.h"

#include <sys/epoll.h>
#include <sys/mman.h>

/* The model's memfd, which every program of the sequence inherits. */
constexpr int MODEL_FD = 200;

/* A little less than the library waits for the proxy. */
constexpr uint64_t CONTROL_TIMEOUT_MS = 240;

struct model *model;

void model_create(uint64_t seed)
{
    int file = memfd_create("model", 0);
    REQUIRE(ftruncate(file, sizeof *model) == 0 && dup2(file, MODEL_FD) == MODEL_FD);
    REQUIRE(close(file) == 0);
    model_inherit();
    model->step_start_ms = get_time_ms();
    model->prng.state = seed * 0x9e3779b97f4a7c15;
}

void model_inherit(void)
{
    model = mmap(nullptr, sizeof *model, PROT_READ | PROT_WRITE, MAP_SHARED, MODEL_FD, 0);
    REQUIRE(model != MAP_FAILED);
}

size_t choose_below(size_t count)
{
    return prng_next_below(&model->prng, count);
}

size_t choose_size(size_t max_bytes)
{
    return prng_next_size(&model->prng, max_bytes);
}

bool is_one_in(size_t count)
{
    return prng_is_one_in(&model->prng, count);
}

static bool is_skipped(const char *name)
{
    const char *item = getenv("PRELOAD_SKIP");
    size_t len = strlen(name);
    while (item != nullptr) {
        if (strcspn(item, ",") == len && strncmp(item, name, len) == 0)
            return true;
        const char *comma = strchr(item, ',');
        item = comma != nullptr ? comma + 1 : nullptr;
    }
    return false;
}

bool should_choose(const char *name, size_t weight)
{
    return choose_below(100) < weight && !is_skipped(name);
}

size_t get_index(const struct endpoint *endpoint)
{
    return (size_t)(endpoint - model->endpoints);
}

struct endpoint *get_peer(const struct endpoint *endpoint)
{
    return &model->endpoints[get_index(endpoint) ^ 1];
}

int choose_descriptor(const struct endpoint *endpoint)
{
    return endpoint->duplicate_fd >= 0 && is_one_in(2) ? endpoint->duplicate_fd : endpoint->fd;
}

size_t get_unread_bytes(const struct endpoint *endpoint)
{
    return get_peer(endpoint)->sent_bytes - endpoint->received_bytes;
}

bool will_be_readable(const struct endpoint *endpoint)
{
    return get_unread_bytes(endpoint) > 0 || get_peer(endpoint)->is_shut_down;
}

bool has_arrived_bytes(const struct endpoint *endpoint)
{
    return endpoint->arrived_bytes > endpoint->received_bytes;
}

void record_edge(struct endpoint *endpoint)
{
    if ((endpoint->epoll_events & EPOLLET) != 0)
        endpoint->is_armed = true;
}

void record_step_start(void)
{
    model->had_slow_step = may_resend_late();
    model->step_start_ms = get_time_ms();
}

bool may_resend_late(void)
{
    return config.has_library &&
           (model->had_slow_step || get_time_ms() - model->step_start_ms >= CONTROL_TIMEOUT_MS);
}
