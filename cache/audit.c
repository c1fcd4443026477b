/* Finding the damage that a reader of entries would miss, and a daemon would die of: in the other
 * tables, in the list of free pages, and in the parts of a page that only a change looks at. LMDB
 * has no call for the last, so its file is read here.
 */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "cache/store.h"
#include "util/cleanup.h"

#define ANY_SIZE SIZE_MAX

#define NUMBER sizeof(uint64_t)

static const struct {
    size_t least_key, most_key, value;
} shapes[TABLE_COUNT] = {
    [TABLE_ENTRIES] = {NUMBER, NUMBER, ANY_SIZE},
    [TABLE_SLOTS] = {NUMBER, NUMBER + NAME_MAX, sizeof(struct slot)},
    [TABLE_LINKS] = {2 * NUMBER, 2 * NUMBER + NAME_MAX, 1},
    [TABLE_GAPS] = {2 * NUMBER, 2 * NUMBER, NUMBER},
    [TABLE_AGES] = {2 * NUMBER, 2 * NUMBER, 0},
    [TABLE_IDS] = {NUMBER, NUMBER, NUMBER},
    [TABLE_BLOBS] = {2 * NUMBER, 2 * NUMBER, ANY_SIZE},
    [TABLE_META] = {NUMBER, NUMBER, ANY_SIZE},
};

/* Version 1 of LMDB's file. Another one is left unexamined. */

#define FILE_VERSION 1
#define META_PAGES 2
#define FREE_TABLE 0
#define MOST_DEPTH 32

enum {
    PAGE_BRANCH = 0x01,
    PAGE_LEAF = 0x02,
    PAGE_OVERFLOW = 0x04,
    PAGE_KINDS = 0xff,

    NODE_OVERFLOWS = 0x01,
    NODE_TABLE = 0x02
};

struct page {
    size_t number;
    uint16_t unused, flags;
    union {
        struct {
            uint16_t lower, upper; /* the free room, between the offsets and their nodes */
        };
        uint32_t length; /* of an overflow, in pages */
    };
    uint16_t offsets[];
};

/* Its key follows, and in a leaf its value. */
struct __attribute__((packed)) node {
    uint32_t size; /* of the value; in a branch, with `flags` above it, the child's number */
    uint16_t flags, key_size;
};

struct tree {
    uint32_t unused;
    uint16_t flags, depth;
    size_t counts[4], root;
};

struct meta_page {
    uint32_t magic, version;
    size_t unused[2];
    struct tree free, tables;
    size_t last_page, transaction;
};

struct audit {
    const char *map;
    size_t page_size, pages;
    bool *seen;
};

static void require(bool sound)
{
    if (!sound)
        store_damaged("a page is malformed");
}

/* A page is in one tree, or it is free. */
static void count_page(struct audit *audit, size_t number)
{
    require(number >= META_PAGES && number < audit->pages && !TAKE_AS(audit->seen[number], true));
}

static const struct page *page_at(const struct audit *audit, size_t number)
{
    return (const void *)(audit->map + number * audit->page_size);
}

static const struct page *enter(struct audit *audit, size_t number, unsigned kind)
{
    count_page(audit, number);
    const struct page *page = page_at(audit, number);
    require(page->number == number && (page->flags & PAGE_KINDS) == kind);
    return page;
}

static void audit_tree(struct audit *audit, const struct tree *tree, bool of_tables);

static void audit_value(struct audit *audit, const struct node *node, size_t room, bool of_tables)
{
    const char *value = (const char *)(node + 1) + node->key_size;
    struct tree table;
    size_t first;

    if (of_tables) {
        require(node->flags == NODE_TABLE && node->size == sizeof table && sizeof table <= room);
        memcpy(&table, value, sizeof table);
        require(!table.flags);
        audit_tree(audit, &table, false);
    } else if (node->flags) {
        require(node->flags == NODE_OVERFLOWS && sizeof first <= room);
        memcpy(&first, value, sizeof first);
        const struct page *page = enter(audit, first, PAGE_OVERFLOW);
        require(sizeof *page + node->size <= page->length * audit->page_size);
        for (size_t i = 1; i < page->length; i++)
            count_page(audit, first + i);
    } else {
        require(node->size <= room);
    }
}

static void audit_page(struct audit *audit, size_t number, unsigned depth, bool of_tables)
{
    const struct page *page = enter(audit, number, depth > 1 ? PAGE_BRANCH : PAGE_LEAF);
    size_t lowest = audit->page_size;

    require(page->lower > sizeof *page && page->lower <= page->upper && page->upper < lowest);
    for (size_t i = 0; i < (page->lower - sizeof *page) / sizeof *page->offsets; i++) {
        size_t at = page->offsets[i], end = at + sizeof(struct node);
        const struct node *node = (const void *)((const char *)page + at);
        require(end <= audit->page_size && (end += node->key_size) <= audit->page_size);
        lowest = at < lowest ? at : lowest;
        if (depth > 1)
            audit_page(audit, node->size | (uint64_t)node->flags << 32, depth - 1, of_tables);
        else
            audit_value(audit, node, audit->page_size - end, of_tables);
    }
    require(lowest == page->upper);
}

static void audit_tree(struct audit *audit, const struct tree *tree, bool of_tables)
{
    require(tree->depth <= MOST_DEPTH && !tree->depth == (tree->root == SIZE_MAX));
    if (tree->depth)
        audit_page(audit, tree->root, tree->depth, of_tables);
}

static void close_cursor(MDB_cursor **cursor)
{
    mdb_cursor_close(*cursor);
}
#define auto_cursor __attribute__((cleanup(close_cursor)))

static MDB_cursor *open_cursor(struct cache *cache, MDB_dbi table)
{
    MDB_cursor *cursor;

    store_check(mdb_cursor_open(cache->txn, table, &cursor));
    return cursor;
}

static bool step(MDB_cursor *cursor, MDB_val *key, MDB_val *value)
{
    int rc = mdb_cursor_get(cursor, key, value, MDB_NEXT);

    if (rc != MDB_NOTFOUND)
        store_check(rc);
    return !rc;
}

/* Each record is a count, and so many page numbers. */
static void audit_free_pages(struct cache *cache, struct audit *audit)
{
    auto_cursor MDB_cursor *cursor = open_cursor(cache, FREE_TABLE);

    for (MDB_val key, value; step(cursor, &key, &value);) {
        size_t count, number;
        require(key.mv_size == sizeof number && value.mv_size >= sizeof count);
        memcpy(&count, value.mv_data, sizeof count);
        require(count < value.mv_size / sizeof number);
        for (size_t i = 1; i <= count; i++) {
            memcpy(&number, (const char *)value.mv_data + i * sizeof number, sizeof number);
            count_page(audit, number);
        }
    }
}

static void audit_pages(struct cache *cache, const char *map)
{
    MDB_stat st;

    store_check(mdb_env_stat(cache->env, &st));
    struct audit audit = {map, st.ms_psize};
    const struct meta_page *meta =
        (const void *)page_at(&audit, mdb_txn_id(cache->txn) % META_PAGES)->offsets;
    if (meta->version != FILE_VERSION)
        return;
    require(meta->last_page < cache->map_size / audit.page_size);
    audit.pages = meta->last_page + 1;
    auto_free bool *seen = audit.seen = must(calloc(audit.pages, sizeof *seen));
    audit_tree(&audit, &meta->free, false);
    audit_tree(&audit, &meta->tables, true);
    audit_free_pages(cache, &audit);
}

static void audit_records(struct cache *cache, enum table table)
{
    auto_cursor MDB_cursor *cursor = open_cursor(cache, cache->tables[table]);

    for (MDB_val last = {0}, key, value; step(cursor, &key, &value); last = key) {
        if (key.mv_size < shapes[table].least_key || key.mv_size > shapes[table].most_key ||
            (shapes[table].value != ANY_SIZE && value.mv_size != shapes[table].value))
            store_damaged("a record has the wrong size");
        if (last.mv_size && mdb_cmp(cache->txn, cache->tables[table], &last, &key) >= 0)
            store_damaged("its records are out of order");
    }
}

void cache_audit(struct cache *cache)
{
    void *map = mmap(NULL, cache->map_size, PROT_READ, MAP_SHARED, cache->file, 0);

    if (map == MAP_FAILED)
        store_check(errno);
    audit_pages(cache, map);
    munmap(map, cache->map_size);
    for (int table = 0; table < TABLE_COUNT; table++)
        audit_records(cache, table);
}
