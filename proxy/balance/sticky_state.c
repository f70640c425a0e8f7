#include "balance/sticky_state.h"

#include "net/address.h"

#include <stdlib.h>
#include <sys/stat.h>

struct sticky_state *sticky_state_new(const struct endpoint *listen)
{
    struct sticky_state *state = malloc(sizeof *state);
    if (state == nullptr)
        return nullptr;
    struct stat netns = {};
    (void)stat("/proc/self/ns/net", &netns);
    *state = (struct sticky_state){
        .seed = endpoint_hash(hash_number(HASH_SEED, netns.st_ino), listen), .ref_count = 1};
    return state;
}

struct sticky_state *sticky_state_ref(struct sticky_state *state)
{
    if (state != nullptr)
        state->ref_count++;
    return state;
}

void sticky_state_unref(struct sticky_state *state)
{
    if (state != nullptr && --state->ref_count == 0)
        free(state);
}
