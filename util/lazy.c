#include "util/lazy.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

int lazy_load(const char *library, const char *const *names, void *table, struct why *why)
{
    void *handle = dlopen(library, RTLD_NOW);

    for (char *slot = table; handle && *names; names++, slot += sizeof handle) {
        void *symbol = dlsym(handle, *names);
        if (!symbol)
            break;
        memcpy(slot, &symbol, sizeof symbol);
    }
    if (*names)
        return why_set(why, -ELIBACC, "%s; install the package that holds %s", dlerror(), library);
    return 0;
}
