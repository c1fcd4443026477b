/* Whether passthrough can be had, as far as that can be told without a mount. */
#include <linux/capability.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#include "fs/fs.h"
#include "util/cleanup.h"
#include "util/file.h"

/* The capability must hold for the whole machine, not only in a user namespace. */
static bool is_administrator(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    auto_free char *map = NULL;

    return !syscall(SYS_capget, &header, sets) && sets[0].effective & CAP_TO_MASK(CAP_SYS_ADMIN) &&
           (file_load("/proc/self/uid_map", 65536, &map, NULL) < 0 || strstr(map, " 4294967295"));
}

enum io_mode session_io_mode(enum io_mode wanted, const char *data, struct why *reason)
{
    struct utsname system;

    uname(&system);
    if (wanted == IO_DAEMON)
        return why_set(reason, IO_DAEMON, "--io daemon was given");
    if (!HAVE_PASSTHROUGH)
        return why_set(reason, IO_DAEMON,
                       "passthrough needs a build against libfuse 3.17 or newer");
    if (strverscmp(system.release, "6.9") < 0)
        return why_set(reason, IO_DAEMON, "passthrough needs Linux 6.9 or newer");
    if (!is_administrator())
        return why_set(reason, IO_DAEMON, "passthrough needs CAP_SYS_ADMIN");
    return why_set(reason, IO_PASSTHROUGH,
                   wanted == IO_AUTO ? "the kernel, libfuse and the daemon's privilege allow it"
                                     : "--io passthrough was given");
}
