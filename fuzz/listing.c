/* The input is read as each kind of listing, and as a reply. Only real names may come out. */
#include <limits.h>

#include "fuzz/fuzz.h"
#include "origin/remote/libraries.h"
#include "origin/remote/listing.h"
#include "origin/remote/reply.h"
#include "util/map.h"

static int check_name(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    REQUIRE(*name && strlen(name) <= NAME_MAX && !strchr(name, '/'));
    REQUIRE(strcmp(name, ".") && strcmp(name, ".."));
    REQUIRE(!st || st->version.size <= INT64_MAX);
    return 0;
}

static void check_names(const struct listing *listing)
{
    struct map seen = {0};

    listing_give(listing, &seen, true, check_name, NULL);
    map_clear(&seen);
}

static void read_as_reply(const char *text, size_t size)
{
    auto_reply struct reply reply = {0};

    for (const char *line = text, *end; (end = memchr(line, '\n', text + size - line));) {
        reply_add_line(&reply, line, end + 1 - line);
        line = end + 1;
    }
    bytes_add(&reply.body, text, size);
    reply_read_code(&reply);
    REQUIRE(reply_error(&reply) < 0 && reply_stat(&reply, size).version.size == size);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    auto_free char *text = fuzz_text(bytes, size);
    auto_listing struct listing dav = {0}, s3 = {0}, html = {0};

    REQUIRE(!libraries_load_web(NULL));
    if (!listing_read_dav(text, size, "top", &dav, NULL)) {
        REQUIRE(dav.count && !*dav.items[0].name);
        check_names(&dav);
    }
    if (!listing_read_s3(text, size, "top/", &s3, NULL))
        check_names(&s3);
    listing_read_html(text, "top", &html);
    check_names(&html);
    read_as_reply(text, size);
    return 0;
}
