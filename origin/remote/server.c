#include "origin/remote/server.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

#include "origin/origin.h"
#include "util/cleanup.h"
#include "util/text.h"

enum server server_named(const char *product)
{
    return !strncasecmp(product, "XRootD", 6)   ? SERVER_XROOTD
           : !strncasecmp(product, "dCache", 6) ? SERVER_DCACHE
                                                : SERVER_ORDINARY;
}

enum server server_of_listing(const char *bytes, size_t size)
{
    auto_free char *start = must(strndup(bytes, size < 1024 ? size : 1024));

    return strstr(start, "xmlns:lp3=\"LCGDM:\"")                         ? SERVER_XROOTD
           : strstr(start, "xmlns:lp2=\"http://apache.org/dav/props/\"") ? SERVER_MOD_DAV
                                                                         : SERVER_ORDINARY;
}

int server_xrootd_error(const char *text)
{
    static const struct {
        const char *words;
        int error;
    } causes[] = {
        {"; not a directory", ENOENT},        {"; is a directory", EISDIR},
        {"; directory not empty", ENOTEMPTY}, {"; file exists", EEXIST},
        {"; no space left", ENOSPC},          {"; disk quota exceeded", EDQUOT},
        {"; read-only file system", EROFS},   {"; file name too long", ENAMETOOLONG},
    };
    /* "Unable to rename /a;b; directory not empty" */
    const char *cause = text ? strrchr(text, ';') : NULL;

    for (size_t i = 0; cause && i < COUNT(causes); i++)
        if (!strncasecmp(cause, causes[i].words, strlen(causes[i].words)))
            return -causes[i].error;
    return 0;
}

int server_check_path(enum server server, const char *path)
{
    /* It ends a path at the first ?, even an encoded one, and its listings are lines. */
    if (server == SERVER_XROOTD && strpbrk(path, "?\r\n"))
        return why_set(origin_detail(), -EILSEQ,
                       "XRootD cannot take a name with '?' or a line break; rename it");
    if (server != SERVER_DCACHE)
        return 0;
    json_auto_t *unicode = json_string(path);
    return unicode ? 0
                   : why_set(origin_detail(), -EILSEQ, "a name in dCache must be UTF-8; rename it");
}

int server_check_new(enum server server, const char *path)
{
    /* Its listings would show it one byte short. */
    if (server == SERVER_XROOTD && strlen(path_name(path)) >= NAME_MAX)
        return why_set(origin_detail(), -ENAMETOOLONG,
                       "a name in XRootD has at most %d bytes; rename it", NAME_MAX - 1);
    return server_check_path(server, path);
}

void server_warn(enum server server, const char *origin)
{
    if (server == SERVER_XROOTD)
        log_warning("%s is XRootD, which cannot take names with '?' or a line break, and ignores "
                    "Overwrite: a file that a program other than stagefs makes at the very moment "
                    "of a flush to that name can be lost",
                    origin);
    if (server == SERVER_DCACHE)
        log_warning("%s is dCache, which takes only names in UTF-8, and checks Overwrite before it "
                    "moves: a file that a program other than stagefs makes in between can be lost",
                    origin);
}
