mount.stagefs(8)

# NAME

mount.stagefs, umount.fuse.stagefs - mount stagefs from fstab or systemd

# SYNOPSIS

*mount -t stagefs* [*-o* _OPTION_,...] _ORIGIN_ _MOUNTPOINT_

*umount* _MOUNTPOINT_

*systemctl start stagefs@*_ESCAPED-MOUNTPOINT_*.service*

# DESCRIPTION

*mount*(8) runs this helper, which runs *stagefs mount*. Each *-o* _NAME_=_VALUE_
becomes one of the MOUNT OPTIONS of *stagefs*(1); *\_* may stand for *-*, and
double quotes let a value hold commas. If that origin is already served at that
mount point, the helper changes nothing and succeeds.

Options that are meant for *mount*(8) or systemd, such as *noauto*, *nofail*,
*\_netdev* and *x-\**, are passed over. A mount is always *nosuid* and *nodev*.
*ro*, *noexec*, *sync*, *dirsync* and *remount* are refused. *user=*_NAME_ runs
the daemon as that user.

*umount*(8) runs *umount.fuse.stagefs*, which flushes first and leaves the mount
in place if that fails. It waits out an outage of the origin until it is
interrupted. With *-l* or *-f* it unmounts at once, and the daemon flushes
afterwards. So it may for a mount that *mount*(8) did not make: use *stagefs
umount* for those.

*mount*(8) looks for both helpers in _/sbin_ only.

# FSTAB

```
/lustre/work /stage stagefs allow_other,_netdev,x-systemd.requires-mounts-for=/lustre 0 0
```

The last option starts the mount after its origin, and stops it before. systemd
gives an unmount 90 seconds by default; prefer the unit below where a flush may
take longer.

# SYSTEMD

The instance of *stagefs@.service* is the mount point, as *systemd-escape --path*
writes it. The unit is active once the mount serves; it has 15 minutes to deliver
an earlier mount's rescue archive first. Stopping it flushes
everything, and waits out an outage of the origin, for up to 15 minutes. After a
crash it restarts, and goes on with the flush.

By default the mount lies over its own origin and is open to all users. The
daemon acts at the origin as each of them, for which it needs CAP_SETUID,
CAP_SETGID and their entries in _/proc_. A drop-in changes the origin and the
options:

```
[Unit]
RequiresMountsFor=/lustre/work

[Service]
Environment=ORIGIN=/lustre/work "OPTIONS=--user alice --max-ops 200"
```

# EXIT STATUS

0 on success, 1 for a wrong option, 32 if mounting or flushing failed.

# SEE ALSO

*stagefs*(1), *stagefs.conf*(5), *fstab*(5), *systemd.mount*(5)
