stagefs(1)

# NAME

stagefs - keep a job's files on its node, and flush only what survives

# SYNOPSIS

*stagefs run* [_options_] _ORIGIN_ _MOUNTPOINT_ *--* _COMMAND_...

*stagefs* _COMMAND_ [_options_] [_arguments_]

*stagefs* [_COMMAND_] *--help*

*stagefs --version*

# DESCRIPTION

stagefs is a FUSE filesystem for a job's working directory. Names and file
bodies are kept on the node, in the mount's _state_. Inputs are fetched from the
_origin_ when they are first read. A change is _flushed_ to the origin after a
delay, so a file that is removed before then costs the origin nothing.

Other hosts see a change only once it is flushed. A _barrier_ flushes at once,
and fails if it cannot: *fsync*(2), *sync*, the end of *exec* or *run*, and
*umount*. What no barrier has covered is lost if the node reboots.

_ORIGIN_ is one of these, and a directory may also be the mount point:

- a directory;
- *http://* or *https://*, which are read-only;
- *dav://* or *davs://*;
- *s3://*_BUCKET_*/*_PREFIX_;
- *null:*, which discards everything.

A _SIZE_ reads like *64M* or *2G*, in powers of 1024. A duration _D_ reads like
*200ms*, *5s* or *1h*.

# COMMANDS

## run [options] ORIGIN MOUNTPOINT -- COMMAND...

Mounts, runs the command, flushes and unmounts. Each run has its own state and,
where the node allows it, its own mount namespace. Signals are passed on. Takes
the MOUNT OPTIONS.

It first flushes your dead states of _ORIGIN_ on this node. After SIGTERM, what
is not flushed at once goes to a rescue archive; see RESCUE.

*--grace* _D_
	After SIGTERM, keep serving for this long while the command checkpoints
	(*15s*). Files that were already closed are flushed first.

*--rescue* _DIR_
	If the origin takes nothing, save what cannot be flushed in _DIR_, as a tar file.

*--timeout* _D_
	Give up on the last flush after this long. Without it, an outage of the origin
	fails that flush after 10 seconds, unless *run* was sent SIGTERM or SIGHUP.

*--namespace=no*
	Mount where the node's other processes see it. The command then runs without a
	user namespace.

*--real-owners*
	In an ordinary user's namespace, other users and groups show as *nobody* and
	*nogroup*, although *chgrp*(1) and *setfacl*(1) can name them. With this option
	they show as they are, which *cp -p* and *tar* need. Each *stat*(2) is then
	much slower, and a signal can interrupt it. Set-id programs such as *sg*(1)
	need *--namespace=no*.

## mount [options] ORIGIN MOUNTPOINT

Starts a daemon, and returns once the mount serves. If a daemon died there, its
flush goes on. Takes the MOUNT OPTIONS.

SIGTERM, SIGHUP or an unmount makes the daemon flush and exit. It waits out an
outage of the origin, until it is killed or gets SIGINT. What it cannot flush
stays in the state, or after a signal in an archive; see RESCUE.

*-f*, *--foreground*
	Stay in front.

*--this-step*
	Mount inside a Slurm step, although the daemon will be killed at its end.

## umount [options] MOUNTPOINT

Flushes everything, then unmounts. If either fails, the mount stays.

*--timeout* _D_
	Give up after this long.

*--persist*
	As for *sync*.

*--force*
	Unmount anyway, and leave the rest in the state for *recover*.

*--rescue*
	As *--force*, but leave the rest in an archive; see RESCUE.

## exec [options] -- COMMAND...

Runs one task in the mount that holds the current directory. The task sees what
the origin held when it began. At its end, what it changed is flushed, and no
other task's files are waited for.

*stagefs-bash* and *stagefs-rm* run *bash*(1) and *rm*(1) in this way, for
engines that take only a program's name.

*--mount* _PATH_
	Use this mount.

*--timeout* _D_
	Give up on the flush after this long.

*--attach*
	Take no command: the process that has started *stagefs* is the task. Print
	*ready* once it has begun, and flush when standard input ends.

## sync [options] PATH...

Flushes everything at and below each _PATH_.

*--timeout* _D_
	Give up after this long.

*--persist*
	Wait out an outage of the origin, which otherwise fails the flush after 10
	seconds.

## status [options] [MOUNTPOINT | ORIGIN]

Shows the daemon, the I/O mode, the cache, what is pending, stuck or failed, and
the requests served and sent. Without _MOUNTPOINT_, shows the mount that holds
the current directory, or else all of yours on this node. It asks nothing of the
origin, and fails only if a daemon does not answer.

Here, and for *sync*, *pending* and *set*, the directory of a *run* reaches it
from outside its job, and a state directory stands for its mount.

For a directory that no daemon on this node serves, it shows your rescue
archives there; for root, everyone's.

*--json*
	Print one line of JSON for each mount. In its strings, *\\xNN* stands for a
	control character, a backslash or a byte that is not UTF-8.

*--prometheus*
	Print metrics for node_exporter's textfile collector. Without _MOUNTPOINT_,
	covers every mount that you may ask. A dead one has *stagefs_up* 0, and shows
	what is pending in it. The labels are *mountpoint*, *user*, *batch_job* and
	*ordinal*, which numbers the mounts that agree in the others.

*--watch*
	Repeat, with rates, until interrupted or until the mount ends.

*--interval* _D_
	How often *--watch* repeats (*2s*).

## pending [options] [PATH]

Lists what is unflushed at and below _PATH_, oldest first: its age, size, kind
of change, rule, and why it waits. Without _PATH_, lists the mounts that
*status* would show.

*--json*
	Print a JSON array.

## set [options] MOUNTPOINT | --all

Changes a live mount, until it is unmounted.

*--all*
	Change all your mounts on this node; for root, everyone's.

*--max-ops* _N_, *--max-bandwidth* _SIZE_
	As in MOUNT OPTIONS. *0* lifts the limit, up to the site's ceiling.

*--log-level* _LEVEL_, *--log* _SINK_
	As in MOUNT OPTIONS. Naming the same file again reopens it, as log rotation
	needs.

## doctor [options] DIR

Says whether you can mount over _DIR_ on this node, which I/O mode and cache you
would get, the site's ceilings, and whether the state would outlive a job, each
with its remedy. It tries a mount in a temporary directory below _DIR_, and
fails if neither *mount* nor *run* would work.

*--state* _DIR_, *--state-root* _DIR_, *--data* _DIR_, *--cache-size* _SIZE_, *--io* _MODE_
	As in MOUNT OPTIONS.

## prefetch PATH...

Fetches files and trees before they are needed.

## evict PATH...

Drops clean bodies from the cache.

## list [options]

Lists the live and dead states on this node.

*--state-root* _DIR_
	Look for states there too.

*--json*
	Print JSON.

## recover [options] ORIGIN | --state DIR | --all

Finishes the flush of a mount whose daemon died, without mounting. While a
process still writes to one of its files by passthrough, it names them, keeps
the state and fails; run it again afterwards. Root acts as the state's owner.

With _ORIGIN_, it finishes your dead states of that directory, and delivers your
rescue archives in it. That works on any host.

*--state* _DIR_
	Recover this state.

*--all*
	Recover every dead state that *list* shows. Credentials in the environment are
	not used for other users' states.

*--timeout* _D_
	Give up after this long.

*--persist*
	As for *sync*.

*--copy-to* _DIR_
	Deliver nothing, and copy the files of the archives in _ORIGIN_ there, as
	*check* does.

*--rescue*
	Time is short: begin with an archive; see RESCUE.

*--trust*
	Accept a state from before a reboot, which may have lost writes.

*--state-root* _DIR_, *--ca-file* _FILE_, *--token-file* _FILE_, *--log-level* _LEVEL_
	As in MOUNT OPTIONS.

*--input-cache* _DIR_, *--input-cache-size* _SIZE_, *--max-ops* _N_, *--max-bandwidth* _SIZE_, *--log* _SINK_
	Likewise.

## check [options]

Verifies a dead state and lists what is unflushed in it. It changes nothing, and
fails if *recover* would refuse the state.

*--state* _DIR_
	The state.

*--copy-to* _DIR_
	Copy the unflushed files there. A new _DIR_ is private. In one that others can
	enter, the copies lose their permissions for group and others.

*--json*
	Print JSON.

## rules [options] PATH...

Says which rules apply to each path, and from which line. See
*stagefs-rules*(5).

*--rules* _FILE_, *--rule* '_PATTERN WORDS_', *--profile* _NAME_
	Use these, and not the rules of the mount that holds the path. Without
	_PATH_, check the file or print the profile.

*--json*
	Print JSON.

## pack [options] DIR

Packs the files below _DIR_, a directory at the origin or a URL, and merges the
packs in it, without what has been removed or replaced. A mount shows the files
under the rule *pack*. Files of more than 64 MiB, special files, other users'
files, and those with an ACL or extended attributes stay as they are. It is safe
beside running mounts, and may be interrupted and run again. Root acts as the
owner of _DIR_.

*--remove*
	Remove the files once their pack is durable and has been read back. Otherwise
	they stay, and hide their packed copies. One that has changed, is locked, or
	is seen to be open for writing stays too.

*--wait* _D_
	Before *--remove*, wait until the newest file is this old, so that one which
	another host is still writing can show that. The default is 40s on a network
	filesystem, and otherwise 0s.

*--quiet*
	Show no progress.

*--max-ops* _N_
	The most requests a second to the origin.

*--ca-file* _FILE_, *--token-file* _FILE_
	For a URL, as in the MOUNT OPTIONS.

## unpack [options] PATH...

Restores packed files as a mount shows them, with both versions of a conflict.
_PATH_ is a directory to search for archives, or an archive; then name all those
of its directory. A file that hides its packed copy stays. Root restores each file
and removes each archive with the ids and groups of the archive's owner.

*--into* _DIR_
	Restore below this directory, and not beside the archives.

*--remove*
	Remove the archives once every file is restored.

## bench [options] DIR [-- COMMAND...]

Runs the command, or a storm of small tasks, in a scratch directory in _DIR_:
directly, and then through stagefs. Checks that both leave the same tree, and
compares their times and requests. Takes the MOUNT OPTIONS.

*--job* *results*|*untar*|*clone*|*scan*|*import*
	Instead of the storm, write 1,000 small files, unpack or clone a tree of them,
	read such a tree, or import Python modules.

*--pack* _PATH_
	Pack this directory of the inputs before the run through stagefs.

*--second*
	Run the job or the command twice on each side, and measure the second time.
	That shows what *--input-cache* saves.

*--tasks* _N_
	The storm's tasks (*1000*); or the command's, to compute rates from.

*--workers* _N_
	The storm's tasks at once (*8*).

*--seed* _DIR_
	Copy these inputs into the scratch directory.

*--ignore* _PATTERN_,...
	Leave these names out of the comparison.

*--latency* _D_, *--origin-ops* _N_
	Slow _DIR_ down: delay each request, or serve this many a second.

*--no-meter*
	Use _DIR_ itself, which gives exact times but no counts.

*--keep*
	Keep the scratch directory.

*--json*
	Print JSON.

## report [options] INPUT...

Sums counters across nodes, and draws one HTML page from the files of *--stats*,
*--trace* and *bench --json*, and from Swift's info files. Drawing needs
matplotlib.

*-o*, *--output* _FILE_
	The page (_stagefs-report.html_).

*--json*
	Print the sums as JSON.

*--merge* _FILE_
	Write the traces as one, for Perfetto.

*--plots* _DIR_
	Save each plot as an SVG file.

## meter [options] DIR MOUNTPOINT

Shows _DIR_ at _MOUNTPOINT_, and counts the requests that reach it. The counts
are in _MOUNTPOINT/.meter_.

*--latency* _D_
	Delay every request.

*--max-ops* _N_
	Serve this many requests a second, shared by all your meters of _DIR_.

*--cache* _D_
	Let the kernel keep names and attributes for this long (*1s*).

*--stats* _FILE_, *--trace* _FILE_
	As in MOUNT OPTIONS.

*--by-directory*
	Add the five costliest directories to the counts.

*--referee* _SOCKET_
	Let the program at this socket fail or hold each request.

*-o*, *--options* _LIST_
	Mount options for libfuse.

*-f*, *--foreground*
	Stay in front, and print the counts at the end.

# MOUNT OPTIONS

*stagefs.conf*(5) sets a site's defaults and ceilings for these. In the names
that *--log*, *--stats* and *--trace* take, *%h* stands for the host and *%p* for
the process.

*--state* _DIR_
	Where names and unflushed files are kept. The default is a private directory
	below the state root, derived from the user, the origin and the mount point.

*--state-root* _DIR_
	Where default states go: _/run/stagefs_ if you can write there, otherwise
	_/dev/shm_.

*--data* _DIR_
	Keep file bodies there and not in the state. Use it on a node with an SSD.

*--cache-size* _SIZE_
	The limit for bodies, at least 4K. The default is a quarter of their filesystem
	and, in memory, at most a quarter of the cgroup's limit.

*--input-cache* _DIR_
	Also keep what is fetched in a private directory in _DIR_, where your later
	and other mounts on the node find it. They still check each file's version at
	the origin. Off by default. For several users, give _DIR_ the mode 1777.

*--input-cache-size* _SIZE_
	The limit for that, for each user. The default is found as for *--cache-size*.

*--flush-delay* _D_
	How long a change stays on the node (*5s*).

*--ttl* _D_
	How long a change at the origin may go unseen (*3s*).

*--rules* _FILE_, *--profile* _NAME_
	Rules for paths, from a file or built in. *--profile* may be repeated. See
	*stagefs-rules*(5).

*--rule* '_PATTERN WORDS_'
	One more line of rules, after those. May be repeated.

*--inputs* _FILE_
	Further files to show in the mount. See *stagefs-manifest*(5).

*--inputs-base* _DIR_|_URL_
	Where the relative names of that list are, as for a checksum list.

*--io* *auto*|*daemon*|*passthrough*
	Whether the daemon or the kernel moves file data (*auto*). Passthrough needs
	Linux 6.9, libfuse 3.17 and CAP_SYS_ADMIN.

*--fsync* *origin*|*local*
	Whether *fsync*(2) is a barrier (*origin*), or returns at once.

*--max-ops* _N_
	Make at most this many calls to the origin a second. A network filesystem's
	client may add requests of its own.

*--max-bandwidth* _SIZE_
	Fetch and flush at most this many bytes a second, together.

*--ca-file* _FILE_
	Trust these certificates for TLS. A directory is read as *X509_CERT_DIR* is.

*--token-file* _FILE_
	Send the origin the bearer token in this file.

*--xattrs*
	Support extended attributes.

*--allow-other*
	Let other users in, under the files' modes and ACLs. A root daemon acts at the
	origin as the user who made the call, so that quotas and root squash apply too.
	Each user has *exec*, *sync*, *status* and *pending* for their own files. Their
	unflushed files may take just under half of the cache that others leave. If the
	daemon is not root's, other users can only read.

*--user* _NAME_
	As root: mount for this user. The daemon takes their ids and groups before it
	touches the origin or the state. It keeps CAP_SYS_ADMIN only with
	*--io passthrough*.

*--log-level* *error*|*warning*|*info*|*debug*
	What the daemon logs (*warning*, at which a healthy mount logs nothing).

*--log* *stderr*|*syslog*|_FILE_
	Where it logs: by default to syslog in the background, otherwise to stderr.
	The mount never waits for its log. Past 1 MiB of waiting lines, further ones
	are dropped and counted.

*--stats* _FILE_
	Save the counters there at the end, as JSON.

*--trace* _FILE_
	Record requests, fetches, flushes and barriers in the Chrome trace format.

# RESCUE

When a job is ended from outside with many changes unflushed, they are first
written to one file in _ORIGIN_*/.stagefs-rescue-*_UID_, and then delivered from
it for as long as the job lives. If the command goes on after SIGTERM, such a
file follows its changes meanwhile, in case the node is lost. The origin must be
a directory in which the user may write.

The same user's next mount of that directory, on any node, delivers the rest
before it serves. It fails, and names the archive, if that is damaged or cannot
be delivered. *status* _ORIGIN_ shows such archives, and *recover* _ORIGIN_
delivers them.

# EXIT STATUS

0 on success, 1 on failure, 2 on a usage error. *run* and *exec* pass on their
command's status, and exit 75 if it succeeded but its files could not be
flushed or met a conflict. They exit 126 or 127 if it could not be run or found.

# ENVIRONMENT

*STAGEFS_CONFIG*
	The site's defaults. It lifts no ceiling. See *stagefs.conf*(5).

*STAGEFS_MOUNT*
	Set by *run* to its mount point. *exec* uses it when the current directory is
	in no mount.

*STAGEFS_ORIGIN*
	Where *exec* finds no mount, it mounts over this directory on demand.

*STAGEFS_PROFILE*, *STAGEFS_RULES*
	The rules of that mount.

*STAGEFS_INPUT_CACHE*
	The *--input-cache* of that mount.

*STAGEFS_LINGER*
	How long that mount stays once it is unused and flushed (*30s*).

*STAGEFS_REQUIRE*
	If *1*, *exec* fails where it has no mount. Otherwise it warns and runs the
	command.

*AWS_ACCESS_KEY_ID*, *AWS_SECRET_ACCESS_KEY*, *AWS_SESSION_TOKEN*
	Keys for S3. Without them the profile's are used, and are renewed when they
	expire. With none at all, requests are unsigned.

*AWS_PROFILE*, *AWS_DEFAULT_PROFILE*, *AWS_CONFIG_FILE*, *AWS_SHARED_CREDENTIALS_FILE*
	The profile (*default*), and its files (_~/.aws/config_ and
	_~/.aws/credentials_). Its keys, *credential_process*, *region*,
	*endpoint_url* and *ca_bundle* are read as the AWS CLI reads them.

*AWS_REGION*, *AWS_DEFAULT_REGION*, *AWS_ENDPOINT_URL_S3*, *AWS_ENDPOINT_URL*, *AWS_CA_BUNDLE*
	The S3 region, server and certificate authority, in place of the profile's.

*STAGEFS_CREDENTIAL_TIMEOUT*
	How long a *credential_process* may run (*1m*).

*STAGEFS_HTTP_USER*, *STAGEFS_HTTP_PASSWORD*, *STAGEFS_HTTP_TOKEN*
	Credentials for an HTTP or WebDAV origin. _~/.netrc_ is read too.

*BEARER_TOKEN*, *BEARER_TOKEN_FILE*
	Without such credentials, a token for a *davs://* origin, or an *https://* one
	that asks for it. After them, _$XDG\_RUNTIME\_DIR/bt\_uUID_ and _/tmp/bt\_uUID_
	are tried.

*X509_USER_PROXY*, *X509_USER_CERT*, *X509_USER_KEY*
	A client certificate for a *davs://* or *https://* origin: the proxy (by
	default _/tmp/x509up\_uUID_), or else the certificate and its key.

*X509_CERT_DIR*
	More authorities to trust; by default _/etc/grid-security/certificates_.

*STAGEFS_HTTP_HOSTS*
	Other hosts that get the credentials, over TLS: names, or domains with a
	leading dot, separated by commas. With *none*, no token or certificate is
	looked for.

*STAGEFS_HTTP_TIMEOUT*, *STAGEFS_HTTP_RETRIES*
	How long a transfer may stall (*30s*), and how often it is repeated (*4*).

*STAGEFS_PYTHON*
	The interpreter that *report* runs.

*NOTIFY_SOCKET*
	*mount* tells systemd there when it serves.

# EXAMPLES

Run a job over its own directory:

	stagefs run . . -- make -j8

Slow a mount down while the file servers are busy:

	stagefs set --max-ops 50 /scratch/alice/stage

More, with scripts for Slurm, are in _/usr/share/stagefs/examples_.

# SEE ALSO

*stagefs.conf*(5), *stagefs-rules*(5), *stagefs-manifest*(5),
*mount.stagefs*(8), *spank_stagefs*(8), *fusermount3*(1)
