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
path,url,size,sha256
ref/genome.fa,https://data.example.org/genome.fa,3145728
inputs/grid.nc,/lustre/archive/grid-v2.nc
```

# COLUMNS

_path_ (or _name_, _file_, _target_, _destination_)
	Where the file appears, relative to the mount's root. It hides the origin's
	file of that name.

_url_ (or _source_, _uri_, _location_)
	An *http*, *https*, *dav*, *davs* or *s3* URL, or an absolute path.

_size_ (or _bytes_, _length_)
	Optional: the size in bytes.

_sha256_ (or _checksum_, _hash_, _digest_)
	Optional: 64 hexadecimal digits. The file is then fetched whole and checked
	before a job gets its first byte, so it must fit in the cache.

# SYNTAX

The first row decides whether tabs, commas, semicolons or spaces separate the
fields. A field that holds the separator goes between double quotes.

The header is optional. With one, the columns may come in any order, and others
are ignored. Empty rows, lines that start with *#*, CRLF and a byte-order mark
are accepted.

A malformed field, or a path that leaves the mount or is listed twice, stops the
mount, with the line. A file may hold 1 GiB, and a line 16 KiB.

# SEE ALSO

*stagefs*(1), *sha256sum*(1)
