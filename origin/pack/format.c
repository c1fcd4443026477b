#include "origin/pack/format.h"

#include <endian.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

#define MAGIC "sfs-pack"
#define BLOCK_GOAL (48 << 10)

/* The numbers of a record, in their stored order. */
/* clang-format off */
#define FIELDS(X) \
    X(parent) X(kind) X(self.number) X(content.number) X(size) X(offset) X(sum) X(object) \
    X(stamp) X(mtime) X(mode) X(extra_size) X(flags) X(self.pack) X(content.pack) X(written) \
    X(replaces.pack) X(replaces.number) X(uid) X(gid) X(moves)
/* clang-format on */

static const struct record no_record = {.name = ""};

bool pack_is_name(const char *name)
{
    return !fnmatch("stagefs-*-*.tar", name, 0);
}

char *pack_name(const char *host, int64_t wall)
{
    struct timespec time = clock_to_timespec(wall);
    char stamp[32];
    struct tm tm;

    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%S", gmtime_r(&time.tv_sec, &tm));
    return text_format("stagefs-%s-%s.%09ld.tar", host, stamp, time.tv_nsec);
}

void *pack_grow(void *array, size_t count, size_t item)
{
    return count & (count - 1) ? array : must(reallocarray(array, count ? 2 * count : 1, item));
}

void buffer_add(struct buffer *buffer, const void *bytes, size_t size)
{
    if (!size)
        return;
    if (size > buffer->room - buffer->size) {
        buffer->room = 2 * buffer->size + size;
        buffer->bytes = must(realloc(buffer->bytes, buffer->room));
    }
    if (bytes)
        memcpy(buffer->bytes + buffer->size, bytes, size);
    else
        memset(buffer->bytes + buffer->size, 0, size);
    buffer->size += size;
}

void buffer_add_word(struct buffer *buffer, uint64_t word)
{
    word = htole64(word);
    buffer_add(buffer, &word, sizeof word);
}

uint64_t word_at(const void *bytes, size_t index)
{
    uint64_t word;

    memcpy(&word, (const char *)bytes + index * sizeof word, sizeof word);
    return le64toh(word);
}

static uint64_t hash_words(uint64_t a, uint64_t b)
{
    return text_hash(0, (uint64_t[]){htole64(a), htole64(b)}, 2 * sizeof a);
}

int ref_compare(struct pack_ref a, struct pack_ref b)
{
    if (a.pack != b.pack)
        return a.pack < b.pack ? -1 : 1;
    return (a.number > b.number) - (a.number < b.number);
}

uint64_t ref_hash(struct pack_ref ref)
{
    return hash_words(ref.pack, ref.number) ?: 1;
}

int key_compare(uint64_t parent, const char *name, const struct record *record)
{
    if (parent != record->parent)
        return parent < record->parent ? -1 : 1;
    return strcmp(name, record->name);
}

uint64_t directory_id(uint64_t parent, const char *name, uint64_t tries)
{
    return text_hash(hash_words(parent, tries), name, strlen(name));
}

bool name_is_valid(const char *name)
{
    return *name && strlen(name) <= NAME_MAX && !strchr(name, '/') && strcmp(name, ".") &&
           strcmp(name, "..");
}

struct content_key content_key(struct pack_ref content)
{
    struct content_key key;

    snprintf(key.name, sizeof key.name, "/c%08x", content.number);
    return key;
}

void sums_add(struct buffer *sums, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += CHUNK)
        buffer_add_word(sums, text_hash(0, (const char *)bytes + done, MIN(CHUNK, size - done)));
}

uint64_t sums_total(const void *sums, size_t size)
{
    return size == sizeof(uint64_t) ? word_at(sums, 0) : text_hash(0, sums, size);
}

struct record *record_copy(const struct record *record)
{
    size_t length = strlen(record->name) + 1;
    struct record *copy = must(malloc(sizeof *copy + length + record->extra_size));
    char *tail = (char *)(copy + 1);

    *copy = *record;
    copy->name = memcpy(tail, record->name, length);
    copy->extra = tail + length;
    if (record->extra_size)
        memcpy(tail + length, record->extra, record->extra_size);
    return copy;
}

bool record_alias(const struct record *record, struct record *alias)
{
    if (record->kind != RECORD_ANCHOR && !(record->kind == RECORD_DIRECTORY && record->moves) &&
        !(record->kind == RECORD_FILE && record->flags & RECORD_LINKED))
        return false;
    *alias = (struct record){record->object,           ALIAS_NAME,   record->name,
                             strlen(record->name) + 1, RECORD_ALIAS, .offset = record->parent};
    return true;
}

static void add_number(struct buffer *buffer, uint64_t number)
{
    unsigned char bytes[10];
    size_t size = 0;

    for (; number > 0x7f; number >>= 7)
        bytes[size++] = number | 0x80;
    bytes[size++] = number;
    buffer_add(buffer, bytes, size);
}

/* Past the end, `at` becomes NULL. */
static uint64_t take_number(const unsigned char **at, const unsigned char *end)
{
    uint64_t number = 0;

    for (unsigned shift = 0; *at && *at < end && shift < 64; shift += 7) {
        unsigned char byte = *(*at)++;

        number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return number;
    }
    *at = NULL;
    return 0;
}

void record_encode(struct buffer *block, const struct record *record, const struct record *base)
{
    base = base ?: &no_record;
#define DIFFERENCE(field) (uint64_t)(record->field ^ base->field),
    const uint64_t differences[] = {FIELDS(DIFFERENCE)};
    uint64_t present = 0;

    for (size_t i = 0; i < COUNT(differences); i++)
        present |= (uint64_t) !!differences[i] << i;
    add_number(block, present);
    for (size_t i = 0; i < COUNT(differences); i++)
        if (differences[i])
            add_number(block, differences[i]);
    buffer_add(block, record->name, strlen(record->name) + 1);
    buffer_add(block, record->extra, record->extra_size);
}

/* Returns where the next record begins, or NULL. */
static const unsigned char *decode(const unsigned char *at, const unsigned char *end,
                                   const struct record *base, struct record *record)
{
    uint64_t present = take_number(&at, end);

#define TAKE_FIELD(field)                                                                          \
    record->field = base->field ^ (present & 1 ? take_number(&at, end) : 0);                       \
    present >>= 1;
    FIELDS(TAKE_FIELD)
    const unsigned char *nul = at && !present ? memchr(at, 0, end - at) : NULL;
    if (!nul || record->extra_size >= (size_t)(end - nul))
        return NULL;
    record->name = (const char *)at;
    record->extra = nul + 1;
    return nul + 1 + record->extra_size;
}

static bool extra_is_text(const struct record *record)
{
    return record->extra_size > 1 && record->extra_size <= PATH_MAX &&
           strnlen(record->extra, record->extra_size) == record->extra_size - 1;
}

static bool is_valid_leaf(const struct record *record)
{
    uint64_t chunks = howmany(record->size, CHUNK);

    if (record->size > CONTENT_MOST)
        return false;
    switch (record->kind) {
    case RECORD_FILE:
        return name_is_valid(record->name) &&
               (S_ISREG(record->mode) || (S_ISLNK(record->mode) && extra_is_text(record) &&
                                          record->size == record->extra_size - 1));
    case RECORD_DIRECTORY:
    case RECORD_ANCHOR:
        return name_is_valid(record->name) && S_ISDIR(record->mode) && record->object > TOP_ID;
    case RECORD_REMOVAL:
        return name_is_valid(record->name);
    case RECORD_CONTENT:
        return !strncmp(record->name, "/c", 2) &&
               record->extra_size == (chunks > 1 ? chunks * sizeof(uint64_t) : 0);
    case RECORD_ALIAS:
        return !strcmp(record->name, ALIAS_NAME) && extra_is_text(record) &&
               name_is_valid(record->extra);
    default:
        return false;
    }
}

struct block *block_parse(const void *bytes, size_t size, bool leaf)
{
    const unsigned char *at = bytes, *end = at + size;
    struct record base = no_record, previous = {.name = ""}, record;
    auto_free uint32_t *starts = NULL;
    size_t count = 0;

    for (; at < end; previous = record) {
        PUSH(starts, count) = at - (const unsigned char *)bytes;
        at = decode(at, end, &base, &record);
        if (!at || !(leaf ? is_valid_leaf(&record) : record.kind == RECORD_BRANCH) ||
            key_compare(record.parent, record.name, &previous) < 0)
            return NULL;
        if (count == 1)
            base = record;
    }
    struct block *block = must(malloc(sizeof *block + count * sizeof *starts + size));
    *block = (struct block){base, (unsigned char *)(block->starts + count), size, count};
    if (count) {
        memcpy(block->starts, starts, count * sizeof *starts);
        memcpy(block->starts + count, bytes, size);
    }
    return block;
}

void block_get(const struct block *block, size_t index, struct record *record)
{
    decode(block->bytes + block->starts[index], block->bytes + block->size,
           index ? &block->base : &no_record, record);
}

size_t block_seek(const struct block *block, uint64_t parent, const char *name)
{
    size_t low = 0, high = block->count;

    while (low < high) {
        size_t middle = (low + high) / 2;
        struct record record = {.name = ""};

        block_get(block, middle, &record);
        if (key_compare(parent, name, &record) > 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

#define FOOTER_WORDS (sizeof(struct footer) / sizeof(uint64_t))

void footer_encode(struct buffer *index, const struct footer *footer)
{
    uint64_t words[FOOTER_WORDS];
    size_t start = index->size;

    memcpy(words, footer, sizeof words);
    for (size_t i = FOOTER_WORDS; i--;)
        buffer_add_word(index, words[i]);
    buffer_add_word(index, text_hash(0, index->bytes + start, sizeof words));
    buffer_add(index, MAGIC, sizeof(uint64_t));
}

int footer_decode(const void *bytes, uint64_t archive_size, struct footer *footer)
{
    uint64_t words[FOOTER_WORDS];
    struct footer found;

    if (word_at(bytes, FOOTER_WORDS + 1) != word_at(MAGIC, 0))
        return -ENOENT;
    for (size_t i = 0; i < FOOTER_WORDS; i++)
        words[i] = word_at(bytes, FOOTER_WORDS - 1 - i);
    memcpy(&found, words, sizeof found);
    if (found.format > PACK_FORMAT && found.format < UCHAR_MAX)
        return -EPROTO;
    if (word_at(bytes, FOOTER_WORDS) != text_hash(0, bytes, sizeof words))
        return -EBADMSG;
    /* It is that of a pack which is the last member of this one. */
    if (found.start > archive_size || found.size != archive_size - found.start - TAR_END)
        return -ENOENT;
    if (found.format != PACK_FORMAT || !found.id || found.part >= found.parts ||
        found.size > archive_size || found.height >= HEIGHT_MOST || found.includes > found.size ||
        found.include_count > (found.size - found.includes) / sizeof(uint64_t))
        return -EBADMSG;
    *footer = found;
    return 0;
}

int record_compare(const struct record *a, const struct record *b)
{
    return key_compare(a->parent, a->name, b)
               ?: (a->written < b->written) - (a->written > b->written)
               ?: ref_compare(a->self, b->self);
}

static int by_key(const void *left, const void *right)
{
    return record_compare(*(struct record *const *)left, *(struct record *const *)right);
}

void records_sort(const struct record **records, size_t count)
{
    if (count)
        qsort(records, count, sizeof(void *), by_key);
}

static void end_block(struct index *index)
{
    const struct record *base = index->base ?: &no_record;
    const struct buffer *block = &index->block;

    PUSH(index->branches, index->count) = record_copy(&(struct record){
        base->parent, base->name, .kind = RECORD_BRANCH, .offset = index->taken + index->bytes.size,
        .size = block->size, .sum = text_hash(0, block->bytes, block->size)});
    buffer_add(&index->bytes, block->bytes, block->size);
    index->block.size = 0;
    free(TAKE(index->base));
}

void index_add(struct index *index, const struct record *record)
{
    record_encode(&index->block, record, index->base);
    index->base = index->base ?: record_copy(record);
    index->moved |= !!record->moves;
    if (index->block.size >= BLOCK_GOAL)
        end_block(index);
}

void index_end(struct index *index, const uint64_t *includes, size_t include_count,
               struct footer *footer)
{
    for (footer->height = 0;; footer->height++) {
        if (index->base || !index->count)
            end_block(index);
        if (index->count == 1)
            break;
        auto_free struct record **below = TAKE(index->branches);
        for (size_t i = 0, count = TAKE_AS(index->count, 0); i < count; i++) {
            index_add(index, below[i]);
            free(below[i]);
        }
    }
    footer->moved |= index->moved;
    footer->root = index->branches[0]->offset;
    footer->root_size = index->branches[0]->size;
    footer->root_sum = index->branches[0]->sum;
    const size_t start = index->bytes.size;
    for (size_t i = 0; i < include_count; i++)
        buffer_add_word(&index->bytes, includes[i]);
    footer->includes = index->taken + start;
    footer->include_count = include_count;
    footer->include_sum =
        text_hash(0, include_count ? index->bytes.bytes + start : NULL, index->bytes.size - start);
}

void index_clear(struct index *index)
{
    while (index->count)
        free(index->branches[--index->count]);
    free(index->branches);
    free(index->base);
    free(index->block.bytes);
    free(index->bytes.bytes);
}
