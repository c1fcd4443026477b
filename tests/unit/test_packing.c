#include "tests/unit/unit.h"

#include <stdlib.h>
#include <string.h>

#include "cache/packing.h"

/* Words of every length, often equal to an earlier one. */
static struct entry random_entry(void)
{
    uint64_t words[ENTRY_WORDS];
    struct entry entry;

    for (size_t i = 0; i < ENTRY_WORDS; i++) {
        words[i] = ((uint64_t)mrand48() << 32 ^ (uint32_t)mrand48()) >> lrand48() % 64;
        if (lrand48() % 3 == 0)
            words[i] = i && lrand48() % 4 ? words[lrand48() % i] : 0;
    }
    memcpy(&entry, words, sizeof entry);
    return entry;
}

static void any_entry_comes_back_and_a_cut_one_is_refused(void **state)
{
    for (int round = 0; round < 20000; round++) {
        struct entry entry = random_entry(), back;
        struct entry_packed packed;

        if (!round)
            memset(&entry, 0xa5, sizeof entry);
        entry_pack(&entry, &packed);
        assert_true(entry_unpack(packed.bytes, packed.size, &back));
        assert_memory_equal(&back, &entry, sizeof entry);
        assert_false(entry_unpack(packed.bytes, packed.size - 1, &back));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_entry_comes_back_and_a_cut_one_is_refused)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
