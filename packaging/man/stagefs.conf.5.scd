stagefs.conf(5)

# NAME

stagefs.conf - a site's defaults and ceilings for the mount options of stagefs

# SYNOPSIS

_/etc/stagefs.conf_, or _PREFIX/etc/stagefs.conf_ for an install outside _/usr_

# DESCRIPTION

Each line sets one of the MOUNT OPTIONS of *stagefs*(1), without its dashes:

```
# Compute nodes have 256 GiB and an SSD.
data = /local/stagefs
cache-size = 200G
max-ops = 200
log = syslog
xattrs
```

The file is read whenever a mount starts: by *mount*, *run*, a mount on demand,
*mount.stagefs*(8) and the systemd unit. Later lines win, and the command line
wins over them all. To change a mount that is running, use *stagefs set*.

# CEILINGS

*cache-size-ceiling* = _SIZE_
	The most for *--cache-size*, and for *--input-cache-size*.

*max-ops-ceiling* = _N_, *max-bandwidth-ceiling* = _SIZE_
	The most for *--max-ops* and *--max-bandwidth*, and what a mount gets that
	would have no limit. They also hold for *recover* and *pack*.

A higher value in an option or in *stagefs set* is lowered, with a warning. Each
ceiling holds for one mount, root's too. The lowest wins, of those in
_/etc/stagefs.conf_, in the install's own file and in *STAGEFS_CONFIG*. The first
two are read again at each *stagefs set*, and must be readable by all.

Ceilings guard against mistakes. They do not bind a user who changes the program,
or who works at the origin without it.

# SYNTAX

- *=*, *:* or a blank separates the name from the value.
- Names may be in any case, with *\_* for *-*, and may keep their leading dashes.
- A switch stands alone, or takes *yes* or *no*.
- *#* and *;* start a comment at the start of a line or after a blank. Single or
  double quotes keep them in a value. Nothing in a value is expanded, and paths
  must be absolute.
- Empty lines, CRLF and a byte-order mark are accepted.

An unknown name or a bad value stops the mount, with the file and the line. So
does a file of more than 64 KiB. *stagefs doctor* reads the file too, which
makes it the check to run after an edit.

Do not set *state* here, since two mounts cannot share one. Set *state-root*.

# ENVIRONMENT

*STAGEFS_CONFIG*
	Names another file, which must exist. If it is empty, no defaults are read.
	It lifts no ceiling.

# SEE ALSO

*stagefs*(1), *mount.stagefs*(8)
