/* The index of a pack, as bytes: records, the blocks that hold them, and the footer. Nothing here
 * does I/O or has a lock, and what is decoded is not trusted. docs/packs.md describes the layout.
 */
#pragma once

#include "origin/pack/pack.h"

#define PACK_FORMAT 2
#define INDEX_NAME ".stagefs-index"

#define TAR_BLOCK 512
#define TAR_END (2 * TAR_BLOCK)

#define BLOCK_MOST (1 << 20)
#define HEIGHT_MOST 8
#define INCLUDES_MOST (1 << 24)

/* Each has a checksum of its own, so that a part of a file can be checked. */
#define CHUNK (UINT64_C(64) << 10)
#define CONTENT_MOST (UINT64_C(4) << 30)

#define TOP_ID 1

enum record_kind {
    RECORD_FILE = 1, /* or symlink, whose target is `extra` */
    RECORD_DIRECTORY,
    RECORD_ANCHOR, /* shows a directory that has lost its name, if it still holds something */
    RECORD_REMOVAL,
    RECORD_CONTENT, /* `size` bytes at `offset`; `extra` has the sums, if of several chunks */
    RECORD_ALIAS,   /* under an object's id: it is named `extra` in the directory `offset` */
    RECORD_BRANCH,  /* a block of `size` bytes at `offset`, which begins with this key */
};

enum record_flag {
    RECORD_LINKED = 1 << 0,   /* the file may have other names */
    RECORD_BY_CLOCK = 1 << 1, /* from a pack of format 1 */
    RECORD_IMPLIED = 1 << 2,
};

#define ALIAS_NAME "/a"

/* The key is `parent` and `name`. */
struct record {
    uint64_t parent;
    const char *name;
    const void *extra;
    uint32_t extra_size;

    uint32_t kind, flags;
    uint32_t mode, uid, gid;
    uint32_t moves; /* of a directory: how often it was renamed */
    struct pack_ref self, replaces, content;
    int64_t written; /* by the writer's clock; it only breaks ties */
    int64_t mtime;
    uint64_t object, stamp, size, sum, offset;
};

struct buffer {
    unsigned char *bytes;
    size_t size, room;
};

/* Appends to an array that has `count` items and grows by doubling. Gives the new item. */
#define PUSH(array, count)                                                                         \
    (*((array) = pack_grow((array), (count), sizeof(__typeof__(*(array)))), &(array)[(count)++]))
void *pack_grow(void *array, size_t count, size_t item);

/* The array may be NULL if it is empty. */
#define array_each(item, array, count)                                                             \
    for (__typeof__(*(array)) *(item) = (array); (item) && (item) < (array) + (count); (item)++)

/* Adds zeros if `bytes` is NULL. */
void buffer_add(struct buffer *buffer, const void *bytes, size_t size);
void buffer_add_word(struct buffer *buffer, uint64_t word);
uint64_t word_at(const void *bytes, size_t index);

int ref_compare(struct pack_ref a, struct pack_ref b);
uint64_t ref_hash(struct pack_ref ref);
int key_compare(uint64_t parent, const char *name, const struct record *record);
/* By key. Of rivals, the one that keeps the name comes last, since plain tar leaves that. */
int record_compare(const struct record *a, const struct record *b);
void records_sort(const struct record **records, size_t count);
/* The id of a directory that is made under this name, where `tries` earlier ids are in use. */
uint64_t directory_id(uint64_t parent, const char *name, uint64_t tries);
bool name_is_valid(const char *name);

struct content_key {
    char name[12];
};

struct content_key content_key(struct pack_ref content);

/* The checksums of bytes that come in whole chunks, but for the last. Start with a zeroed buffer.
 */
void sums_add(struct buffer *sums, const void *bytes, size_t size);
uint64_t sums_total(const void *sums, size_t size);

static inline bool record_is_directory(const struct record *record)
{
    return record->kind == RECORD_DIRECTORY || record->kind == RECORD_ANCHOR;
}

/* One allocation, with its name and extra bytes. */
struct record *record_copy(const struct record *record);
/* The alias that a record needs, which points into it; false if none. */
bool record_alias(const struct record *record, struct record *alias);

/* Appends a record to a block whose first is `base`; NULL for the first itself. */
void record_encode(struct buffer *block, const struct record *record, const struct record *base);

struct block {
    struct record base;
    const unsigned char *bytes;
    size_t size, count;
    uint32_t starts[];
};

/* One allocation, with a copy of the bytes; NULL unless all are valid records, in order. */
struct block *block_parse(const void *bytes, size_t size, bool leaf);
void block_get(const struct block *block, size_t index, struct record *record);
/* How many of its records are before that key. */
size_t block_seek(const struct block *block, uint64_t parent, const char *name);

/* Offsets but `start` count from `start`. */
struct footer {
    uint64_t format;
    uint64_t id;
    uint64_t part, parts; /* a merge may write several archives; part 0 comes last */
    uint64_t depth;       /* above that of every pack that its writer had seen */
    uint64_t moved;       /* whether it names a directory that was renamed */
    uint64_t withdrawals; /* 1 if it closes what older packs show; of a merge, their sum */
    uint64_t start, size; /* of the index in the archive, with this footer */
    uint64_t height, root, root_size, root_sum;
    uint64_t includes, include_count, include_sum; /* the sorted ids of the packs it replaces */
};

#define FOOTER_SIZE (sizeof(struct footer) + 2 * sizeof(uint64_t))

void footer_encode(struct buffer *index, const struct footer *footer);
/* -ENOENT if those bytes are no footer, -EBADMSG if a damaged one, -EPROTO if a newer one. */
int footer_decode(const void *bytes, uint64_t archive_size, struct footer *footer);

/* An index that is being built. Start with a zeroed one. */
struct index {
    struct buffer bytes; /* whole blocks; its user may empty it, and adds its size to `taken` */
    uint64_t taken;

    struct buffer block;
    struct record *base, **branches;
    size_t count;
    bool moved;
};

#define auto_index __attribute__((cleanup(index_clear))) struct index

/* The records come in order. */
void index_add(struct index *index, const struct record *record);
/* Appends the upper blocks and the ids, and fills in where those are. */
void index_end(struct index *index, const uint64_t *includes, size_t include_count,
               struct footer *footer);
void index_clear(struct index *index);
