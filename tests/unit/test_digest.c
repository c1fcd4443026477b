#include <stdlib.h>
#include <string.h>

#include "tests/unit/unit.h"
#include "util/digest.h"

#define BLOCK ((size_t)DIGEST_BLOCK)
#define SIZE (3 * BLOCK + 100)

static unsigned char bytes[SIZE];

static uint64_t in_pieces(size_t step, size_t overlap)
{
    struct digest digest = {0};

    for (size_t at = 0; at < SIZE; at += step)
        digest_add(&digest, bytes + at, at + step + overlap < SIZE ? step + overlap : SIZE - at,
                   at);
    return digest_end(&digest);
}

static void scramble(void)
{
    unsigned seed = 1;

    for (size_t i = 0; i < SIZE; i++)
        bytes[i] = rand_r(&seed);
}

static void pieces_and_repeats_do_not_matter(void **state)
{
    scramble();
    for (size_t step = 1; step < SIZE; step = 2 * step + 1) {
        assert_int_equal(in_pieces(step, 0), in_pieces(SIZE, 0));
        assert_int_equal(in_pieces(step, 77), in_pieces(SIZE, 0));
    }
}

static void every_byte_matters(void **state)
{
    scramble();
    uint64_t before = in_pieces(SIZE, 0);
    for (size_t i = 0; i < SIZE; i++) {
        bytes[i] ^= 1;
        assert_int_not_equal(in_pieces(SIZE, 0), before);
        bytes[i] ^= 1;
    }
}

static void the_order_of_blocks_matters(void **state)
{
    memset(bytes, 'a', SIZE);
    memset(bytes, 'b', BLOCK);
    uint64_t before = in_pieces(SIZE, 0);
    memset(bytes, 'a', BLOCK);
    memset(bytes + BLOCK, 'b', BLOCK);
    assert_int_not_equal(in_pieces(SIZE, 0), before);
}

static void a_hole_counts_as_zeros(void **state)
{
    const size_t start = 10, end = 2 * BLOCK + 20;
    struct digest digest = {0};

    scramble();
    memset(bytes + start, 0, end - start);
    digest_add(&digest, bytes, start, 0);
    digest_add(&digest, bytes + end, SIZE - end, end);
    assert_int_equal(digest_end(&digest), in_pieces(SIZE, 0));
}

static void nothing_and_zeros_give_one(void **state)
{
    memset(bytes, 0, SIZE);
    assert_int_equal(in_pieces(SIZE, 0), 1);
    assert_int_equal(digest_end(&(struct digest){0}), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_and_repeats_do_not_matter),
        cmocka_unit_test(every_byte_matters),
        cmocka_unit_test(the_order_of_blocks_matters),
        cmocka_unit_test(a_hole_counts_as_zeros),
        cmocka_unit_test(nothing_and_zeros_give_one),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
