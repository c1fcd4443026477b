#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "cache/input/input.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define SIZE (MIB + 12345)
#define READERS 4

static char file[SIZE], *top;
static struct input_cache *cache;
static _Atomic uint64_t fetched;
static enum {
    HONEST,
    FAILING, /* gives wrong bytes, and then says so */
    RETRYING /* gives wrong bytes, and then the right ones */
} manner;

static int give_all(const char *bytes, uint64_t offset, uint64_t size, input_sink_fn *sink,
                    void *to)
{
    int rc = 0;

    for (uint64_t done = 0; !rc && done < size; done += 10007)
        rc = sink(to, bytes + done, MIN(10007, size - done), offset + done);
    return rc;
}

static int fetch(void *context, uint64_t offset, uint64_t size, input_sink_fn *sink, void *to)
{
    auto_free char *wrong = memset(must(malloc(size)), 'x', size);

    fetched += size;
    if (manner != HONEST)
        give_all(wrong, offset, size, sink, to);
    return manner == FAILING ? -ESTALE : give_all(file + offset, offset, size, sink, to);
}

static int admit(void *context)
{
    return 0;
}

static int take(void *buffer, const void *bytes, size_t size, uint64_t offset)
{
    memcpy((char *)buffer + offset, bytes, size);
    return 0;
}

/* -EBADMSG for wrong bytes, also outside the range. */
static int read_range(const char *key, uint64_t offset, uint64_t size)
{
    auto_free char *got = must(calloc(1, SIZE)), *expected = must(calloc(1, SIZE));
    struct input_copy *copy = input_copy_open(cache, key, SIZE, true);
    int rc =
        copy ? input_copy_read(copy, offset, size, &(struct input_source){fetch, admit}, take, got)
             : fetch(NULL, offset, size, take, got);

    input_copy_close(copy);
    memcpy(expected + offset, file + offset, size);
    return rc ?: memcmp(got, expected, SIZE) ? -EBADMSG : 0;
}

static int read_at_random(const char *key, unsigned *seed)
{
    uint64_t offset = rand_r(seed) % SIZE, most = rand_r(seed) % 2 ? 9000 : 400000;
    uint64_t size = 1 + rand_r(seed) % most;

    return read_range(key, offset, MIN(size, SIZE - offset));
}

static int begin(void **state)
{
    unsigned seed = 1;

    for (size_t i = 0; i < SIZE; i++)
        file[i] = (char)(i / 50000 % 4 == 2 ? 0 : rand_r(&seed));
    top = must(mkdtemp(must(strdup("/dev/shm/input-cache-XXXXXX"))));
    manner = HONEST;
    fetched = 0;
    return input_cache_open(top, 3 * MIB, &cache, NULL);
}

static int end(void **state)
{
    auto_free char *path = top;

    input_cache_close(cache);
    return file_remove_tree(path);
}

static glob_t copies(void)
{
    auto_free char *pattern = text_format("%s/*/*.copy", top);
    glob_t found;

    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    return found;
}

static void any_range_is_fetched_only_once(void **state)
{
    for (unsigned round = 0; round < 2; round++) {
        unsigned seed = 1;
        fetched = 0;
        for (int i = 0; i < 40; i++)
            assert_int_equal(read_at_random("key", &seed), 0);
        assert_true(round ? !fetched : fetched);
    }
}

static void only_what_the_source_vouches_for_is_kept(void **state)
{
    manner = FAILING;
    assert_int_equal(read_range("key", 0, SIZE), -ESTALE);
    manner = RETRYING;
    assert_int_equal(read_range("key", 0, SIZE), 0);
    manner = HONEST;
    assert_int_equal(read_range("key", 0, SIZE), 0);
    fetched = 0;
    assert_int_equal(read_range("key", 0, SIZE), 0);
    assert_int_equal(fetched, 0);
}

/* A power cut may leave any page unwritten, or the file short. */
static void damage_is_a_miss_and_is_mended(void **state)
{
    static const char zeros[4096];
    unsigned seed = 1;

    assert_int_equal(read_range("key", 0, SIZE), 0);
    for (int i = 0; i < 60; i++) {
        glob_t found = copies();
        auto_close int fd = open(found.gl_pathv[0], O_WRONLY);
        uint64_t at = rand_r(&seed) % (i % 2 ? SIZE : 3000);

        globfree(&found);
        assert_int_equal(i % 3 == 0   ? ftruncate(fd, (off_t)at)
                         : i % 3 == 1 ? file_write_at(fd, zeros, sizeof zeros, at)
                                      : file_write_at(fd, "\x5a", 1, at),
                         0);
        assert_int_equal(read_range("key", 0, SIZE), 0);
        fetched = 0;
        assert_int_equal(read_range("key", 0, SIZE), 0);
        assert_int_equal(fetched, 0);
    }
}

static void *read_whole(void *failures)
{
    *(atomic_int *)failures += !!read_range("key", 0, SIZE);
    return NULL;
}

static void *read_many(void *failures)
{
    static atomic_uint seeds;
    unsigned seed = ++seeds;

    for (int i = 0; i < 60; i++)
        *(atomic_int *)failures +=
            !!read_at_random((char[]){(char)('a' + rand_r(&seed) % 12), 0}, &seed);
    return NULL;
}

static void at_once(void *(*reader)(void *))
{
    pthread_t threads[READERS];
    atomic_int failures = 0;

    for (int i = 0; i < READERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, reader, &failures), 0);
    for (int i = 0; i < READERS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(failures, 0);
}

static void readers_share_a_fetch(void **state)
{
    at_once(read_whole);
    assert_int_equal(fetched, SIZE);
}

static void the_limit_holds_among_readers(void **state)
{
    uint64_t used = 0;
    struct stat st;

    at_once(read_many);
    glob_t found = copies();
    for (size_t i = 0; i < found.gl_pathc; i++)
        used += stat(found.gl_pathv[i], &st) ? 0 : st.st_blocks * 512;
    globfree(&found);
    json_auto_t *status = input_cache_json(cache);
    assert_true(fetched > 6 * MIB);
    assert_in_range(json_integer_value(json_object_get(status, "used")), used, 3 * MIB);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, begin, end)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(any_range_is_fetched_only_once), TEST(only_what_the_source_vouches_for_is_kept),
        TEST(damage_is_a_miss_and_is_mended), TEST(readers_share_a_fetch),
        TEST(the_limit_holds_among_readers),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
