#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "origin/origin.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/clock.h"

struct caller {
    struct traffic *traffic;
    enum traffic_kind kind;
    pthread_t thread;
    atomic_bool stop;
    atomic_uint calls;
};

static void *call_until_stopped(void *argument)
{
    struct caller *caller = argument;

    while (!caller->stop) {
        traffic_end(caller->traffic, caller->kind, traffic_begin(caller->traffic, caller->kind),
                    "");
        caller->calls++;
    }
    return NULL;
}

static void start(struct caller *caller, struct traffic *traffic, enum traffic_kind kind)
{
    *caller = (struct caller){traffic, kind};
    assert_int_equal(pthread_create(&caller->thread, NULL, call_until_stopped, caller), 0);
}

static json_int_t field(struct traffic *traffic, const char *key, const char *inner)
{
    json_t *json = traffic_json(traffic), *value = json_object_get(json, key);

    value = inner ? json_object_get(value, inner) : value;
    assert_true(json_is_integer(value));
    json_int_t number = json_integer_value(value);
    json_decref(json);
    return number;
}

static void requests_and_bytes_are_counted(void **state)
{
    struct traffic *traffic = *state;

    traffic_begin(traffic, TRAFFIC_mkdir);
    traffic_begin(traffic, TRAFFIC_setattr);
    traffic_begin(traffic, TRAFFIC_write);
    traffic_begin(traffic, TRAFFIC_write);
    traffic_bytes(traffic, TRAFFIC_write, 5 << 20);
    traffic_bytes(traffic, TRAFFIC_read, 7);
    assert_int_equal(traffic_total(traffic), 4);
    assert_int_equal(field(traffic, "changes", NULL), 2);
    assert_int_equal(field(traffic, "by_kind", "write"), 2);
    assert_int_equal(field(traffic, "bytes_written", NULL), 5 << 20);
    assert_int_equal(field(traffic, "bytes_read", NULL), 7);
}

/* Only lower bounds on time, which no load on the machine can break. */
static void limits_are_not_exceeded_even_after_a_rest(void **state)
{
    struct traffic *traffic = *state;

    traffic_limit(traffic, 100, 1 << 20);
    usleep(300000);
    int64_t began = clock_now();
    for (int i = 0; i < 41; i++)
        traffic_begin(traffic, TRAFFIC_getattr);
    assert_true(clock_now() - began >= 299 * MILLISECOND);

    began = clock_now();
    traffic_bytes(traffic, TRAFFIC_write, 9 << 16);
    assert_true(clock_now() - began >= 399 * MILLISECOND);
    assert_int_equal(traffic_piece(traffic), 1 << 16);
}

static void few_threads_get_as_much_as_many(void **state)
{
    struct traffic *traffic = *state;
    const enum traffic_kind kinds[] = {TRAFFIC_read, TRAFFIC_create};

    for (int few = 0; few < 2; few++) {
        struct caller callers[34];
        unsigned calls[2] = {0};

        traffic_limit(traffic, 100, 0);
        for (size_t i = 0; i < COUNT(callers); i++)
            start(&callers[i], traffic, kinds[i < 4 ? few : !few]);
        while (calls[0] < 30) {
            usleep(10000);
            calls[0] = calls[1] = 0;
            for (size_t i = 0; i < COUNT(callers); i++)
                calls[i >= 4] += callers[i].calls;
        }
        for (size_t i = 0; i < COUNT(callers); i++)
            callers[i].stop = true;
        traffic_limit(traffic, 0, 0);
        for (size_t i = 0; i < COUNT(callers); i++)
            pthread_join(callers[i].thread, NULL);
        assert_in_range(calls[1], 1, 3 * calls[0]); /* in order of arrival it would be 7.5 times */
    }
}

static void *move_a_lot(void *traffic)
{
    traffic_bytes(traffic, TRAFFIC_write, 1 << 30);
    return NULL;
}

static void lifting_a_limit_frees_those_who_wait(void **state)
{
    struct traffic *traffic = *state;
    pthread_t thread;

    traffic_limit(traffic, 0, 1);
    assert_int_equal(pthread_create(&thread, NULL, move_a_lot, traffic), 0);
    while (!field(traffic, "bytes_written", NULL))
        usleep(1000);
    assert_in_range(field(traffic, "bytes_written", NULL), 1, 100);
    traffic_limit(traffic, 0, 0);
    pthread_join(thread, NULL);
    assert_int_equal(field(traffic, "bytes_written", NULL), 1 << 30);
}

static void answer_a_round(struct traffic *traffic, enum traffic_kind kind, int64_t took)
{
    for (int i = 0; i < 20; i++)
        traffic_end(traffic, kind, clock_now() - took, "");
    usleep(260000);
    traffic_end(traffic, kind, clock_now() - took, "");
}

static void the_width_follows_the_origin(void **state)
{
    struct traffic *traffic = *state;

    answer_a_round(traffic, TRAFFIC_create, SECOND);
    answer_a_round(traffic, TRAFFIC_fsync, 60 * SECOND);
    assert_int_equal(traffic_width(traffic, 16), 16);

    answer_a_round(traffic, TRAFFIC_create, 10 * SECOND);
    answer_a_round(traffic, TRAFFIC_create, 10 * SECOND);
    unsigned narrowed = traffic_width(traffic, 16);
    assert_in_range(narrowed, 1, 4);
    assert_int_equal(traffic_width(traffic, 1), 1);

    answer_a_round(traffic, TRAFFIC_create, SECOND);
    answer_a_round(traffic, TRAFFIC_create, SECOND);
    assert_true(traffic_width(traffic, 16) > narrowed);
}

static int setup(void **state)
{
    *state = traffic_new();
    return 0;
}

static int teardown(void **state)
{
    traffic_free(*state);
    return 0;
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(requests_and_bytes_are_counted),  TEST(limits_are_not_exceeded_even_after_a_rest),
        TEST(few_threads_get_as_much_as_many), TEST(lifting_a_limit_frees_those_who_wait),
        TEST(the_width_follows_the_origin),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
