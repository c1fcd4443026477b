#include "cli/record.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

char *record_link(const char *record, const char *name)
{
    auto_free char *path = path_join(record, name);
    char target[PATH_MAX];
    ssize_t size = readlink(path, target, sizeof target);

    return size > 0 ? must(strndup(target, size)) : NULL;
}

char *record_note(const char *record, const char *name)
{
    auto_free char *path = path_join(record, name), *text = NULL;

    return !file_load(path, PATH_MAX, &text, NULL) && *text ? TAKE(text) : NULL;
}

/* Tasks that write at once write the same. */
void record_set_note(const char *record, const char *name, const char *text)
{
    auto_free char *path = path_join(record, name);
    auto_close int fd = open(path, O_WRONLY | O_CLOEXEC);

    file_write_at(fd, text, strlen(text) + 1, 0);
}
