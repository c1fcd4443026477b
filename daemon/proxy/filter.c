/* Which calls go to the proxy. Each costs two context switches and can be interrupted by a signal,
 * so the filter lets through all that it can tell will work as they are.
 */
#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <stddef.h>
#include <string.h>
#include <sys/syscall.h>

#include "daemon/proxy/internal.h"
#include "util/cleanup.h"

/* On these, ids have 32 bits, an argument's low half comes first, and struct stat is the kernel's.
 */
#if defined(__x86_64__) && defined(__LP64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#elif defined(__AARCH64EL__)
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#elif defined(__powerpc64__) && defined(__LITTLE_ENDIAN__)
#define ARCHITECTURE AUDIT_ARCH_PPC64LE
#else
#define ARCHITECTURE 0
#endif

#ifndef SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
#define SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV (1UL << 5)
#endif

#define MOST_STEPS_PER_TRAP 10

static const struct trap traps[] = {
#ifdef SYS_chown
    {SYS_chown, TRAP_CHOWN, ABSENT, 0, ABSENT, 1},
    {SYS_lchown, TRAP_CHOWN, ABSENT, 0, ABSENT, 1, true},
    {SYS_stat, TRAP_STAT, ABSENT, 0, ABSENT, 1},
    {SYS_lstat, TRAP_STAT, ABSENT, 0, ABSENT, 1, true},
#endif
#ifdef SYS_newfstatat
    {SYS_fstat, TRAP_STAT, 0, ABSENT, ABSENT, 1},
    {SYS_newfstatat, TRAP_STAT, 0, 1, 3, 2},
#endif
    {SYS_statx, TRAP_STATX, 0, 1, 2, 3},
    {SYS_fchown, TRAP_CHOWN, 0, ABSENT, ABSENT, 1},
    {SYS_fchownat, TRAP_CHOWN, 0, 1, 4, 2},
    {SYS_setxattr, TRAP_SET_ACL, ABSENT, 0, ABSENT, 1},
    {SYS_lsetxattr, TRAP_SET_ACL, ABSENT, 0, ABSENT, 1, true},
    {SYS_fsetxattr, TRAP_SET_ACL, 0, ABSENT, ABSENT, 1},
    {SYS_getxattr, TRAP_GET_ACL, ABSENT, 0, ABSENT, 1},
    {SYS_lgetxattr, TRAP_GET_ACL, ABSENT, 0, ABSENT, 1, true},
    {SYS_fgetxattr, TRAP_GET_ACL, 0, ABSENT, ABSENT, 1},
    {SYS_getgroups, TRAP_GROUPS, ABSENT, ABSENT, ABSENT, 0},
};

const struct trap *trap_find(int number)
{
    for (size_t i = 0; i < COUNT(traps); i++)
        if (traps[i].number == number)
            return &traps[i];
    return NULL;
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define LOAD_ARGUMENT(index)                                                                       \
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * (size_t)(index))
#define IF_EQUAL(value, then, otherwise) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, then, otherwise)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define NOTIFY BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF)

static void append(struct sock_fprog *program, const struct trap *trap,
                   const struct sock_filter *steps, size_t count)
{
    program->filter[program->len++] = (struct sock_filter)IF_EQUAL(trap->number, 0, count);
    memcpy(program->filter + program->len, steps, count * sizeof *steps);
    program->len += count;
}

static void add_trap(struct sock_fprog *program, const struct trap *trap, bool stats)
{
    const struct sock_filter other_ids[] = {LOAD_ARGUMENT(trap->rest),
                                            IF_EQUAL(UINT32_MAX, 1, 0),
                                            IF_EQUAL(getuid(), 0, 4),
                                            LOAD_ARGUMENT(trap->rest + 1),
                                            IF_EQUAL(UINT32_MAX, 1, 0),
                                            IF_EQUAL(getgid(), 0, 1),
                                            ALLOW,
                                            NOTIFY};
    /* A filter cannot read the attribute's name, but an ACL has 4 bytes and 8 for each entry. */
    const struct sock_filter acl_sized[] = {LOAD_ARGUMENT(trap->rest + 2),
                                            BPF_STMT(BPF_ALU | BPF_AND | BPF_K, 7),
                                            IF_EQUAL(4, 1, 0), ALLOW, NOTIFY};
    const struct sock_filter always[] = {NOTIFY};

    if (trap->kind == TRAP_CHOWN)
        append(program, trap, other_ids, COUNT(other_ids));
    else if (trap->kind == TRAP_SET_ACL || (trap->kind == TRAP_GET_ACL && !stats))
        append(program, trap, acl_sized, COUNT(acl_sized));
    else if (trap->kind == TRAP_GROUPS || stats)
        append(program, trap, always, COUNT(always));
}

/* A result may be written to the caller's memory only if no signal can end its wait meanwhile. */
static int install(bool stats, bool results)
{
    struct sock_filter steps[(COUNT(traps) + 1) * MOST_STEPS_PER_TRAP] = {
        LOAD(arch), IF_EQUAL(ARCHITECTURE, 1, 0), ALLOW, LOAD(nr)};
    struct sock_fprog program = {4, steps};

    for (size_t i = 0; i < COUNT(traps); i++)
        if (results || traps[i].kind == TRAP_CHOWN || traps[i].kind == TRAP_SET_ACL)
            add_trap(&program, &traps[i], stats);
    steps[program.len++] = (struct sock_filter)ALLOW;
    /* This is no sandbox, so the job is spared the slow mitigations that one would get. */
    long fd = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                      SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW |
                          (results ? SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV : 0),
                      &program);
    return fd < 0 ? -errno : (int)fd;
}

int filter_install(bool stats, struct why *why)
{
    int fd = ARCHITECTURE ? install(stats, true) : -ENOSYS;

    if (fd == -EINVAL && !stats)
        fd = install(false, false);
    if (fd == -EINVAL)
        return why_set(why, fd, "this kernel lacks the seccomp calls of Linux 5.19");
    return fd < 0 ? why_set(why, fd, "cannot install a seccomp filter: %s", strerror(-fd)) : fd;
}
