#include "tests/unit/unit.h"

#include <string.h>

#include "bench/nfs.h"
#include "util/cleanup.h"

#define NFS(point, type, reads)                                                                    \
    "device srv:/x mounted on " point " with fstype " type " statvers=1.1\n"                       \
    "\topts:\trw,vers=4.2\n\tage:\t12\n\txprt:\ttcp 1 2 3\n\tper-op statistics\n"                  \
    "\t        NULL: 1 1 0 44 24 0 0 0 0\n\t        READ: " reads " 9 0 1 1 0 0 0 0\n\n"
#define LOCAL(point, type) "device none mounted on " point " with fstype " type "\n"

static const char table[] = LOCAL("/", "ext4") NFS("/data", "nfs4", "7")
    NFS("/data/a\\040b", "nfs", "8") LOCAL("/data/tmp", "tmpfs") LOCAL("/auto", "autofs")
        NFS("/auto", "nfs4", "9") LOCAL("/proc/fs/nfsd", "nfsd");

static json_t *counts_for(const char *path)
{
    auto_free char *copy = strdup(table);

    return nfs_parse(copy, path);
}

static json_int_t reads_for(const char *path)
{
    json_auto_t *counts = counts_for(path);

    if (counts)
        assert_int_equal(json_object_size(counts), 2);
    return counts ? json_integer_value(json_object_get(counts, "READ")) : -1;
}

static void the_innermost_and_last_mount_counts(void **state)
{
    assert_int_equal(reads_for("/data"), 7);
    assert_int_equal(reads_for("/data/a"), 7);
    assert_int_equal(reads_for("/data/a b/run"), 8);
    assert_int_equal(reads_for("/auto/run"), 9);
}

static void other_filesystems_have_no_counts(void **state)
{
    assert_int_equal(reads_for("/database"), -1);
    assert_int_equal(reads_for("/data/tmp/run"), -1);
    assert_int_equal(reads_for("/proc/fs/nfsd"), -1);
}

static void growth_lists_what_grew(void **state)
{
    json_auto_t *before = counts_for("/data"), *after = counts_for("/auto");
    json_auto_t *growth = nfs_growth(before, after);
    json_auto_t *expected = json_pack("{sis{si}}", "total", 2, "by_kind", "READ", 2);

    assert_true(json_equal(growth, expected));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_innermost_and_last_mount_counts),
                                       cmocka_unit_test(other_filesystems_have_no_counts),
                                       cmocka_unit_test(growth_lists_what_grew)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
