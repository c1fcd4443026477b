stagefs-rules(5)

# NAME

stagefs-rules - say which paths of a stagefs mount are flushed, and when

# SYNOPSIS

*stagefs mount* [*--profile* _NAME_]... [*--rules* _FILE_] [*--rule* _LINE_]... _ORIGIN_ _MOUNTPOINT_

# DESCRIPTION

Each line holds a pattern and then words:

```
*.tmp             local
scratch/**        hold private
logs/**           log
"done files/*"    marker
reference/**      pin ttl=forever
```

Later lines win. The profiles come first, then the file, then *--rule*. A path
that no line matches is *flush*. A file follows the rule of its current path, so
moving it out of a held directory releases it. *stagefs rules* _PATH_ shows what
applies, and from which line.

# PATTERNS

Patterns are those of *gitignore*(5), relative to the mount's root. One without
a slash matches a name at any depth, and one that ends in a slash matches only
directories. A pattern that matches a directory does not cover what is in it:
write *dir/\*\**. A line such as *dir/ local* gets a warning, unless another
covers those files. Put a pattern with spaces between quotes.

# WORDS

A path has one of these:

*flush*
	The change leaves *--flush-delay* after the file's last close, or at a
	barrier: *fsync*(2), *stagefs sync*, the end of *stagefs exec*, an unmount.

*hold*
	Nothing leaves in the background or at *fsync*. What still exists leaves at
	*stagefs sync*, at the unmount, or at the end of the task that made it. Use
	it for job directories.

*local*
	Never flushed. It is gone after the unmount, and always takes up cache.

*log*
	New bytes are appended at the origin in batches, even while the file is
	open. Many nodes can append to one file. Overwriting the file makes it
	*flush*. An origin that cannot append refuses this word.

*marker*
	Reaches the origin after the other files of its task; outside *stagefs exec*,
	after all that its user closed before it, anywhere in the mount. If
	one of those fails, the marker is withheld.

*pack*
	Small files, and changes to them, leave together in tar archives, in the
	pattern's top directory. Every mount with the rule shows them as ordinary
	files, and hides the archives. *stagefs pack* packs an existing tree, and
	*stagefs unpack* makes ordinary files again.

*through*
	The change is at the origin before the call returns; for a file's contents,
	that call is *close*(2). The origin decides *mkdir*(2) and *O_EXCL*, so they
	work as locks between nodes.

	So do *flock*(2) and *fcntl*(2) locks, which are taken at the origin. What
	was changed under an exclusive lock is flushed before its release, and is
	seen by the next holder. An origin without such locks gives *ENOLCK*.

	At a directory origin, an existing file is changed in place. Once it has been
	locked, each write goes there at once. Otherwise its changes go at its close,
	with a check for conflicts.

It may also have any of these. A later line takes one back with *-private*,
*-pin*, *-inplace* or *-ttl*.

*private*
	No other host makes names here, so a missing name costs the origin no lookup.

*pin*
	Once fetched, the file is never evicted.

*inplace*
	The file is created at the origin under its own name, and later only its
	changed ranges are sent. A reader there may see it half written. Use it for
	files that a *marker* guards, and for large files with small changes.

*ttl=*_D_, *ttl=forever*
	Replaces *--ttl*. *forever* holds even under *stagefs exec*.

# SYNTAX

*#* starts a comment. Words may be in any case. Tabs, empty lines, CRLF and a
byte-order mark are accepted. An unknown word, or two that contradict each
other, stop the mount, with the file and the line. A file may hold 256 KiB.

# PROFILES

A profile is a rules file that is built into the program. Copies to start from
are in _/usr/share/stagefs/profiles_.

*--profile* may be repeated, or list names with commas. Later ones win.

*batch*
	Ordinary batch jobs. Output and logs arrive while they grow, lock files
	are *through*, and Python's caches stay on the node.

*swift*
	Swift/K on a compute node, mounted at the site's work directory.

*swift-submit*
	Swift/K on the host that runs its client.

*parsl*
	Parsl on a compute node.

*snakemake*
	Snakemake on a compute node.

*nextflow*
	Nextflow on a compute node, mounted at a task's directory.

# SWIFT CDM POLICIES

A policy file is not a rules file, and its regular expressions are not patterns.
These words come closest:

*DEFAULT*
	*flush*

*DIRECT*
	*through*

*LOCAL*
	*ttl=forever*, and not *local*: any input is copied to the node when read.

*BROADCAST*
	*pin ttl=forever*; *stagefs prefetch* fetches ahead of the job.

*GATHER*
	*pack*

# SEE ALSO

*stagefs*(1), *gitignore*(5)
