/* The packed form of extended attributes, which the namespace also stores. */
#include <string.h>

#include "origin/origin.h"
#include "util/cleanup.h"

bool xattr_next(const struct origin_xattrs *all, struct xattr *xattr)
{
    size_t start = xattr->name ? (size_t)(xattr->value - all->bytes) + xattr->size : 0;
    uint32_t size;

    if (start >= all->size)
        return false;
    size_t head = start + strnlen(all->bytes + start, all->size - start) + 1 + sizeof size;
    if (head > all->size)
        return false;
    memcpy(&size, all->bytes + head - sizeof size, sizeof size);
    if (size > all->size - head)
        return false;
    *xattr = (struct xattr){all->bytes + start, all->bytes + head, size};
    return true;
}

bool xattr_find(const struct origin_xattrs *all, const char *name, struct xattr *xattr)
{
    for (struct xattr each = {0}; xattr_next(all, &each);)
        if (!strcmp(each.name, name)) {
            *xattr = each;
            return true;
        }
    return false;
}

void xattr_append(struct origin_xattrs *all, const struct xattr *xattr)
{
    size_t name_size = strlen(xattr->name) + 1;

    all->bytes =
        must(realloc(all->bytes, all->size + name_size + sizeof xattr->size + xattr->size));
    char *end = mempcpy(all->bytes + all->size, xattr->name, name_size);
    end = mempcpy(end, &xattr->size, sizeof xattr->size);
    all->size = (char *)mempcpy(end, xattr->value, xattr->size) - all->bytes;
}
