#include "tests/sim/content.h"

#include <sys/param.h>

#define NOISE_STARTS MIB

const struct content no_content;

static char noise[NOISE_STARTS + MOST_FILE_SIZE];

void content_init(void)
{
    random_seed(0);
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)(1 + random_below(255));
}

const char *content_noise(void)
{
    return noise + random_below(NOISE_STARTS);
}

const struct content *content_write(const struct content *old, uint64_t offset, uint64_t size,
                                    const char *bytes)
{
    struct content *content = NEW(struct content);

    *content = (struct content){MAX(old->size, offset + size), old, offset, offset + size, bytes};
    return content;
}

const struct content *content_resize(const struct content *old, uint64_t size)
{
    struct content *content = NEW(struct content);

    *content = (struct content){size, old};
    return content;
}

/* Visits [start, end) in pieces, each with its bytes or NULL for zeros, while `each` agrees. */
typedef bool piece_fn(char *theirs, const char *ours, uint64_t size);

static bool visit(const struct content *content, char *theirs, uint64_t start, uint64_t end,
                  piece_fn *each)
{
    if (start >= end)
        return true;
    if (start >= content->size)
        return each(theirs, NULL, end - start);
    uint64_t last = MIN(end, content->size);
    uint64_t from = MIN(MAX(content->start, start), last), to = MAX(MIN(content->end, last), from);
    return (from == to ||
            each(theirs + (from - start),
                 content->bytes ? content->bytes + (from - content->start) : NULL, to - from)) &&
           visit(content->below, theirs, start, from, each) &&
           visit(content->below, theirs + (to - start), to, last, each) &&
           visit(&no_content, theirs + (last - start), last, end, each);
}

static bool copy_piece(char *theirs, const char *ours, uint64_t size)
{
    if (ours)
        memcpy(theirs, ours, size);
    else
        memset(theirs, 0, size);
    return true;
}

static bool same_piece(char *theirs, const char *ours, uint64_t size)
{
    return ours ? !memcmp(theirs, ours, size) : !*theirs && !memcmp(theirs, theirs + 1, size - 1);
}

void content_copy(const struct content *content, char *buffer, uint64_t offset, uint64_t size)
{
    visit(content, buffer, offset, offset + size, copy_piece);
}

bool content_has(const struct content *content, const char *bytes, uint64_t offset, uint64_t size)
{
    return (!size || offset + size <= content->size) &&
           visit(content, (char *)bytes, offset, offset + size, same_piece);
}

bool content_is(const struct content *content, const char *bytes, uint64_t size)
{
    return content->size == size && content_has(content, bytes, 0, size);
}

bool content_is_partly(const struct content *after, const char *bytes, uint64_t size)
{
    if (!after->below || size != after->size || after->start == after->end)
        return false;
    auto_free char *old = must(malloc(size));
    auto_free char *new = must(malloc(size));
    content_copy(after->below, old, 0, size);
    content_copy(after, new, 0, size);
    for (uint64_t i = 0; i < size; i++)
        if (bytes[i] != old[i] && bytes[i] != new[i])
            return false;
    return true;
}
