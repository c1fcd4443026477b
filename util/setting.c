#include "util/setting.h"

#include <limits.h>
#include <mntent.h>
#include <string.h>
#include <time.h>

#include "util/cleanup.h"
#include "util/text.h"

static json_t *filesystem_of(const char *path)
{
    FILE *table = *path == '/' ? setmntent("/proc/self/mounts", "re") : NULL;
    auto_free char *type = NULL;
    char line[3 * PATH_MAX];
    size_t longest = 0;

    for (struct mntent row; table && getmntent_r(table, &row, line, sizeof line);) {
        if (strlen(row.mnt_dir) < longest || !path_within(path + 1, row.mnt_dir + 1) ||
            !strcmp(row.mnt_type, "fuse.stagefs"))
            continue;
        longest = strlen(row.mnt_dir);
        free(type);
        type = must(strdup(row.mnt_type));
    }
    if (table)
        endmntent(table);
    return type ? text_json(type) : json_null();
}

void setting_describe(json_t *result, const char *path)
{
    char date[32], host[HOST_NAME_MAX + 1] = "";
    struct tm utc;

    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &utc));
    gethostname(host, sizeof host - 1);
    json_object_set_new(result, "date", json_string(date));
    json_object_set_new(result, "host", text_json(host));
    json_object_set_new(result, "filesystem", filesystem_of(path));
}
