stagefs-manifest(5)

# NAME

stagefs-manifest - a list of inputs to show in a stagefs mount

# SYNOPSIS

*stagefs mount --inputs* _FILE_ _ORIGIN_ _MOUNTPOINT_

# DESCRIPTION

Each line makes one file appear in the mount, whatever the mount's origin is.
The file is fetched when it is first read. It cannot be changed, moved or
removed, and it is never flushed.

```
path,source,size,sha256
ref/genome.fa,https://data.example.org/genome.fa,3145728
inputs/grid.nc,/lustre/archive/grid-v2.nc
```

# COLUMNS

_path_
	Where the file appears, relative to the mount's root.

_source_
	A URL or an absolute path.

_size_
	Optional: the size in bytes.

_sha256_
	Optional: 64 hexadecimal digits. The file is then fetched whole, and a job
	never gets bytes that fail the check.

# SYNTAX

Tabs or commas separate the columns. A header row, empty rows, CRLF and a
byte-order mark are accepted. A path that leaves the mount, or that is listed
twice, stops the mount, with the file and the line.

# SEE ALSO

*stagefs*(1), *sha256sum*(1)
