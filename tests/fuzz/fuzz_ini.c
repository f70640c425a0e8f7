/* Every file is either rejected with a line number, or round-trips through its canonical form. */
#include "config/config.h"
#include "fuzz.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    struct config *config = config_parse("f", data, size, &err);
    if (config == nullptr) {
        fuzz_require(strncmp(err.text, "f:", 2) == 0 && err.text[2] >= '1' && err.text[2] <= '9');
        return 0;
    }
    struct buffer texts[2] = {{0}};
    config_print(config, &texts[0]);
    struct config *reparsed = config_parse("f", texts[0].data, texts[0].len, &err);
    fuzz_require(reparsed != nullptr && config_can_reload(config, reparsed, &err));
    config_print(reparsed, &texts[1]);
    fuzz_require(strcmp(buffer_get_string(&texts[0]), buffer_get_string(&texts[1])) == 0);
    config_free(config);
    config_free(reparsed);
    buffer_free(&texts[0]);
    buffer_free(&texts[1]);
    return 0;
}
