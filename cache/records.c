/* Noting the rows that change, until the journal takes them. */
#include "cache/records.h"

#include <string.h>

#include "util/cleanup.h"

void bytes_append(struct bytes *bytes, const void *more, size_t size)
{
    if (!size)
        return;
    if (bytes->size + size > bytes->room) {
        bytes->room = 2 * (bytes->size + size);
        bytes->start = must(realloc(bytes->start, bytes->room));
    }
    memcpy(bytes->start + bytes->size, more, size);
    bytes->size += size;
}

/* Gaps go with their body, since they are true only of that. */
void journal_note(struct cache *cache, enum table table, const MDB_val *key, const MDB_val *value)
{
    struct journal *journal = cache->journal;
    const struct record record = {value ? RECORD_PUT : RECORD_DELETE, table, key->mv_size,
                                  value ? value->mv_size : 0};

    if (table == TABLE_GAPS)
        return;
    bytes_append(&journal->rows, &record, sizeof record);
    bytes_append(&journal->rows, key->mv_data, key->mv_size);
    if (value)
        bytes_append(&journal->rows, value->mv_data, value->mv_size);
    if (table == TABLE_ENTRIES)
        map_put(&journal->touched, key_number(key, 0))->number = 1;
    journal->count++;
}

void journal_free(struct journal *journal)
{
    if (!journal)
        return;
    free(journal->rows.start);
    map_clear(&journal->touched);
    map_clear(&journal->saved);
    map_clear(&journal->private);
    free(journal);
}
