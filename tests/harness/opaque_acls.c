/* For LD_PRELOAD: a filesystem's POSIX ACLs look like NFSv4 ones, as through an NFS client. The
 * kernel still enforces them and passes them on. Such an ACL has one entry, whose name is the
 * access ACL; that of a file which has none is the mode's.
 */
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define NFS4 "system.nfs4_acl"
#define POSIX "system.posix_acl_"

struct ace {
    uint32_t type, flags, mask, length;
    char who[];
};

static int fail(int error)
{
    errno = error;
    return -1;
}

static size_t add(char *acl, size_t at, uint32_t bits, const char *who, size_t length)
{
    uint32_t mask = (bits & S_IROTH ? 1 : 0) | (bits & S_IWOTH ? 6 : 0) | (bits & S_IXOTH ? 32 : 0);

    memcpy(acl + at, &(struct ace){0, 0, htobe32(mask), htobe32(length)}, sizeof(struct ace));
    memcpy(acl + at + sizeof(struct ace), who, length);
    acl[3]++;
    return at + sizeof(struct ace) + (length + 3) / 4 * 4;
}

ssize_t getxattr(const char *path, const char *name, void *value, size_t size)
{
    char acl[1024] = {0}, posix[512];
    struct stat st;
    size_t end = 4;

    if (strcmp(name, NFS4))
        return strstr(name, POSIX) ? fail(EOPNOTSUPP) : REAL(getxattr)(path, name, value, size);
    if (stat(path, &st) < 0)
        return -1;
    ssize_t length = REAL(getxattr)(path, POSIX "access", posix, sizeof posix);
    if (length > 0 || REAL(getxattr)(path, POSIX "default", NULL, 0) > 0) {
        end = add(acl, end, 0, posix, length > 0 ? length : 0);
    } else {
        end = add(acl, end, st.st_mode >> 6, "OWNER@", 6);
        end = add(acl, end, st.st_mode >> 3, "GROUP@", 6);
        end = add(acl, end, st.st_mode, "EVERYONE@", 9);
    }
    if (size && size < end)
        return fail(ERANGE);
    if (size)
        memcpy(value, acl, end);
    return (ssize_t)end;
}

int setxattr(const char *path, const char *name, const void *value, size_t size, int flags)
{
    const char *acl = value;
    struct ace first;

    if (strcmp(name, NFS4))
        return strstr(name, POSIX) ? fail(EOPNOTSUPP)
                                   : REAL(setxattr)(path, name, value, size, flags);
    memcpy(&first, acl + 4, sizeof first);
    if (acl[3] == 1)
        return REAL(setxattr)(path, POSIX "access", acl + 4 + sizeof first, be32toh(first.length),
                              0);
    return removexattr(path, POSIX "access") < 0 && errno != ENODATA ? -1 : 0;
}
