#include "bench/options.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

#include "util/log.h"
#include "util/units.h"

int option_next(int argc, char **argv, const char *letters, const struct option *options)
{
    int option = getopt_long(argc, argv, letters, options, NULL);

    if (option == '?' || option == ':')
        log_error("%s %s; see 'stagefs %s --help'", argv[optind - 1],
                  option == ':' ? "needs a value" : "is not an option", argv[0]);
    return option;
}

bool option_duration(const char *name, const char *text, int64_t *ns)
{
    if (!units_parse_duration(text, ns))
        return true;
    log_error("%s %s: give a duration such as 500us, 2ms or 1s", name, text);
    return false;
}

bool option_count(const char *name, const char *text, uint64_t least, uint64_t most,
                  uint64_t *count)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);

    if (!isdigit((unsigned char)*text) || *end || value < least || value > most) {
        log_error("%s %s: give a whole number from %" PRIu64 " to %" PRIu64, name, text, least,
                  most);
        return false;
    }
    *count = value;
    return true;
}
