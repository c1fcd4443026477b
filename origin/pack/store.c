/* What has been read of packs, within a budget. Threads that want one page fetch it once. */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "origin/pack/archive.h"
#include "util/cleanup.h"
#include "util/text.h"

#define PAGE (UINT64_C(64) << 10)
#define WINDOW_LEAST 2
#define WINDOW_MOST 64
#define HOLDING_MOST 16

struct cached {
    struct archive *archive;
    uint64_t key;
    void *data; /* a page's bytes, or a block */
    size_t size;
    unsigned refs;
    bool loading;
    TAILQ_ENTRY(cached) unused;
};

static uint64_t page_key(uint64_t page)
{
    return 4 * page + 1;
}

static uint64_t block_key(uint64_t offset, bool leaf)
{
    return 4 * offset + 2 + leaf;
}

static struct pack_store *lock(struct pack_store *store)
{
    pthread_mutex_lock(&store->lock);
    return store;
}

static void unlock(struct pack_store *const *store)
{
    pthread_mutex_unlock(&(*store)->lock);
}

#define LOCKED_STORE(name, of) __attribute__((cleanup(unlock))) struct pack_store *(name) = lock(of)

static void drop(struct pack_store *store, struct cached *cached)
{
    map_remove(&cached->archive->cached, cached->key);
    store->used -= cached->size;
    free(cached->data);
    free(cached);
}

static void trim(struct pack_store *store)
{
    for (struct cached *old; store->used > store->budget && (old = TAILQ_FIRST(&store->unused));) {
        TAILQ_REMOVE(&store->unused, old, unused);
        drop(store, old);
    }
}

static struct cached *add(struct archive *archive, uint64_t key, void *data, size_t size)
{
    struct cached *cached = NEW(struct cached);

    *cached = (struct cached){archive, key, data, size + sizeof *cached, .refs = 1};
    map_put(&archive->cached, key)->pointer = cached;
    archive->store->used += cached->size;
    trim(archive->store);
    return cached;
}

static struct cached *use(struct pack_store *store, struct cached *cached)
{
    if (cached && !cached->refs++)
        TAILQ_REMOVE(&store->unused, cached, unused);
    return cached;
}

static void release(struct pack_store *store, struct cached *cached)
{
    if (!--cached->refs)
        TAILQ_INSERT_TAIL(&store->unused, cached, unused);
    trim(store);
}

void archive_release(struct cached *cached)
{
    if (!cached)
        return;
    LOCKED_STORE(store, cached->archive->store);
    release(store, cached);
}

struct pack_store *pack_store_new(struct origin *origin, uint64_t budget, bool versioned)
{
    struct pack_store *store = NEW(struct pack_store);

    *store = (struct pack_store){origin,
                                 versioned,
                                 PTHREAD_MUTEX_INITIALIZER,
                                 PTHREAD_COND_INITIALIZER,
                                 budget,
                                 .overflow_lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&store->unused);
    TAILQ_INIT(&store->holding);
    return store;
}

void pack_store_limit(struct pack_store *store, uint64_t budget)
{
    LOCKED_STORE(locked, store);
    locked->budget = budget;
    trim(locked);
}

void pack_store_free(struct pack_store *store)
{
    if (store)
        scratch_clear(&store->overflow);
    free(store);
}

struct archive *archive_new(struct pack_store *store, const char *path,
                            const struct origin_stat *st)
{
    struct archive *archive = NEW(struct archive);

    *archive = (struct archive){store, must(strdup(path)), *st, .refs = 1};
    return archive;
}

struct archive *archive_ref(struct archive *archive)
{
    LOCKED_STORE(store, archive->store);
    archive->refs++;
    return archive;
}

static struct origin_file *stop_holding(struct pack_store *store, struct archive *archive)
{
    if (archive->held) {
        TAILQ_REMOVE(&store->holding, archive, holding);
        store->holding_count--;
    }
    return TAKE(archive->held);
}

static bool leave_store(struct archive *archive, struct origin_file **held)
{
    LOCKED_STORE(store, archive->store);

    if (--archive->refs)
        return false;
    map_each (slot, &archive->cached) {
        struct cached *cached = slot->pointer;

        TAILQ_REMOVE(&store->unused, cached, unused);
        store->used -= cached->size;
        free(cached->data);
        free(cached);
    }
    store->scanned_size -= archive->scanned ? archive->footer.size : 0;
    *held = stop_holding(store, archive);
    return true;
}

void archive_unref(struct archive *archive)
{
    struct origin_file *held;

    if (!archive || !leave_store(archive, &held))
        return;
    if (held)
        archive->store->origin->ops->let_go(held);
    if (archive->footer.format == 1 && !archive->scanned)
        fallocate(archive->store->overflow.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                  archive->overflow, archive->footer.size);
    map_clear(&archive->cached);
    free(archive->path);
    free(archive->fault);
    free(archive->includes);
    free(archive->scanned);
    free(archive->filter);
    free(archive);
}

bool archive_is_suspect(struct archive *archive)
{
    LOCKED_STORE(store, archive->store);
    return archive->suspect;
}

bool archive_should_warn(struct archive *archive)
{
    LOCKED_STORE(store, archive->store);
    return !TAKE_AS(archive->warned, true);
}

static void suspect(struct archive *archive)
{
    LOCKED_STORE(store, archive->store);
    archive->suspect = true;
}

int archive_fault(struct archive *archive, const char *what)
{
    suspect(archive);
    return why_set(origin_detail(), -EBADMSG, "the pack %s %s", archive->path, what);
}

static struct origin_file *borrow_held(struct archive *archive)
{
    LOCKED_STORE(store, archive->store);

    if (archive->held) {
        archive->held_users++;
        TAILQ_REMOVE(&store->holding, archive, holding);
        TAILQ_INSERT_TAIL(&store->holding, archive, holding);
    }
    return archive->held;
}

/* Ends a read through `file`. Returns a file to let go, or NULL. */
static struct origin_file *return_held(struct archive *archive, struct origin_file *file,
                                       bool borrowed)
{
    LOCKED_STORE(store, archive->store);
    struct archive *old;

    if (borrowed) {
        archive->held_users--;
        return NULL;
    }
    if (archive->held)
        return file;
    archive->held = file;
    TAILQ_INSERT_TAIL(&store->holding, archive, holding);
    if (++store->holding_count > HOLDING_MOST)
        TAILQ_FOREACH (old, &store->holding, holding)
            if (!old->held_users)
                return stop_holding(store, old);
    return NULL;
}

struct run {
    uint64_t start, end;
    struct cached *pages[WINDOW_MOST];
};

static int fill_pages(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct run *run = context;

    if (offset < run->start || offset > run->end || size > run->end - offset)
        return -EIO;
    for (size_t done = 0, part; done < size; done += part) {
        uint64_t at = offset + done - run->start;

        part = MIN(size - done, PAGE - at % PAGE);
        memcpy((char *)run->pages[at / PAGE]->data + at % PAGE, (const char *)bytes + done, part);
    }
    return 0;
}

/* Checksums vouch for the bytes, so a held file is read without a check of its version. */
static int fetch(struct archive *archive, struct run *run)
{
    const struct version *version = &archive->st.version;
    struct origin *origin = archive->store->origin;
    struct origin_file *file = borrow_held(archive);
    uint64_t size = run->end - run->start;
    bool borrowed = file;
    int rc = file                ? 0
             : origin->ops->hold ? origin->ops->hold(origin, archive->path, version, &file)
                                 : -EOPNOTSUPP;

    if (rc == -EOPNOTSUPP) {
        rc = origin->ops->read(origin, archive->path, version, run->start, size, fill_pages, run);
    } else if (rc == 0) {
        rc = origin->ops->read_held(file, archive->store->versioned ? version : NULL, run->start,
                                    size, fill_pages, run);
        file = return_held(archive, file, borrowed);
        if (file)
            origin->ops->let_go(file);
    }
    if (rc != -ENOENT && rc != -ESTALE)
        return rc;
    suspect(archive);
    return PACK_GONE;
}

/* How many pages to fetch from `page` on, of which the reader needs `needed`. */
static uint64_t plan_window(struct archive *archive, uint64_t page, uint64_t needed)
{
    bool in_index = archive->footer.start && page >= archive->footer.start / PAGE;
    struct stream *stream = in_index ? &archive->index : &archive->data;
    uint64_t most = MIN(MAX(archive->store->budget / PAGE / 4, WINDOW_LEAST), WINDOW_MOST);
    bool forward = page >= stream->next && page - stream->next < stream->window / 2;

    stream->window = MIN(forward ? 2 * stream->window : WINDOW_LEAST, most);
    uint64_t count = MIN(MAX(stream->window, needed), most);
    stream->next = page + count;
    return count;
}

static int get_page(struct archive *archive, uint64_t page, uint64_t needed, struct cached **result)
{
    LOCKED_STORE(store, archive->store);
    const uint64_t size = archive->st.version.size;
    struct run run = {page * PAGE, page * PAGE};
    struct cached *cached;
    size_t count = 0;

    while ((cached = map_get(&archive->cached, page_key(page)).pointer) && cached->loading)
        pthread_cond_wait(&store->changed, &store->lock);
    *result = use(store, cached);
    if (cached)
        return 0;
    for (uint64_t most = plan_window(archive, page, needed);
         count < most && run.end < size && !map_get(&archive->cached, page_key(page + count)).key;
         count++) {
        size_t part = MIN(PAGE, size - run.end);

        run.pages[count] = add(archive, page_key(page + count), must(malloc(part)), part);
        run.pages[count]->loading = true;
        run.end += part;
    }
    pthread_mutex_unlock(&store->lock);
    int rc = fetch(archive, &run);
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < count; i++) {
        run.pages[i]->loading = false;
        if (rc < 0)
            drop(store, run.pages[i]);
        else if (i)
            release(store, run.pages[i]);
    }
    pthread_cond_broadcast(&store->changed);
    *result = rc < 0 ? NULL : run.pages[0];
    return rc;
}

int archive_read(struct archive *archive, void *buffer, uint64_t size, uint64_t offset)
{
    if (offset > archive->st.version.size || size > archive->st.version.size - offset)
        return archive_fault(archive, "is damaged: its index points past its end");
    for (uint64_t at = offset, end = offset + size, part; at < end; at += part) {
        struct cached *page;
        int rc = get_page(archive, at / PAGE, howmany(end, PAGE) - at / PAGE, &page);

        if (!page)
            return rc;
        part = MIN(end - at, PAGE - at % PAGE);
        memcpy((char *)buffer + (at - offset), (char *)page->data + at % PAGE, part);
        archive_release(page);
    }
    return 0;
}

int archive_fetch_end(struct archive *archive)
{
    uint64_t pages = howmany(archive->st.version.size, PAGE);
    struct cached *page;
    int rc = get_page(archive, pages - MIN(pages, WINDOW_LEAST), WINDOW_LEAST, &page);

    archive_release(page);
    return rc;
}

/* Gives the one that is cached by now. `block`, which may be NULL, becomes the store's. */
static struct cached *find_or_add(struct archive *archive, uint64_t key, struct block *block)
{
    LOCKED_STORE(store, archive->store);
    struct cached *cached = use(store, map_get(&archive->cached, key).pointer);

    if (!cached && block)
        return add(archive, key, block,
                   sizeof *block + block->size + block->count * sizeof *block->starts);
    free(block);
    return cached;
}

static bool has_room_for_index(struct pack_store *store, uint64_t size)
{
    LOCKED_STORE(locked, store);
    return locked->scanned_size + size <= locked->budget / 4;
}

/* It also stays in memory if the file cannot take it. */
void archive_keep_index(struct archive *archive, const void *bytes)
{
    struct pack_store *store = archive->store;
    const uint64_t size = archive->footer.size;

    if (size && !has_room_for_index(store, size)) {
        pthread_mutex_lock(&store->overflow_lock);
        archive->overflow = store->overflow.size;
        int rc = scratch_add(&store->overflow, bytes, size);
        pthread_mutex_unlock(&store->overflow_lock);
        if (rc == 0)
            return;
        *origin_detail()->text = 0;
    }
    archive->scanned = must(malloc(size + 1));
    if (size)
        memcpy(archive->scanned, bytes, size);
    LOCKED_STORE(locked, store);
    locked->scanned_size += size;
}

static int load_block(struct archive *archive, const struct record *branch, bool leaf,
                      struct block **block)
{
    auto_free unsigned char *bytes = must(malloc(branch->size + 1));
    int rc = 0;

    if (archive->scanned)
        memcpy(bytes, archive->scanned + branch->offset, branch->size);
    else if (archive->footer.format == 1)
        rc = scratch_read(&archive->store->overflow, bytes, branch->size,
                          archive->overflow + branch->offset);
    else
        rc = archive_read(archive, bytes, branch->size, archive->footer.start + branch->offset);
    if (rc == 0 && text_hash(0, bytes, branch->size) == branch->sum)
        *block = block_parse(bytes, branch->size, leaf);
    return rc;
}

int archive_block(struct archive *archive, const struct record *branch, bool leaf,
                  struct cached **cached, const struct block **block)
{
    const uint64_t size = archive->footer.size, key = block_key(branch->offset, leaf);

    if (branch->size > MIN(BLOCK_MOST, size) || branch->offset > size - branch->size)
        return archive_fault(archive, "is damaged: its index points past its end");
    *cached = find_or_add(archive, key, NULL);
    if (!*cached) {
        struct block *made = NULL;
        int rc = load_block(archive, branch, leaf, &made);

        if (!made)
            return rc ?: archive_fault(archive, "is damaged: its index fails its checks");
        *cached = find_or_add(archive, key, made);
    }
    *block = (*cached)->data;
    return 0;
}
