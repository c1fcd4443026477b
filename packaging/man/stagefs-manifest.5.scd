stagefs-manifest(5)

# NAME

stagefs-manifest - a list of inputs to show in a stagefs mount

# SYNOPSIS

*stagefs mount --inputs* _FILE_ [*--inputs-base* _DIR_|_URL_] _ORIGIN_ _MOUNTPOINT_

# DESCRIPTION

Each file that the list names appears in the mount, whatever the mount's origin
is, and hides the origin's file of that name. It is fetched when it is first
read. It cannot be changed, moved or removed, and it is never flushed.

Its source is an *http*, *https*, *dav*, *davs*, *s3* or *file* URL, an absolute
path, or a name below *--inputs-base*.

Where the list gives no other path, a file appears under its name below the
base. Another URL appears under its last name, and another absolute path below
the deepest directory that holds all such paths.

# LAYOUTS

A table
	See *COLUMNS*.

A checksum list
	What *sha256sum*(1) and its kin, BSD or *openssl dgst* write, also inside a
	PGP signature, which is not checked. With a base, absolute paths that lie
	elsewhere are looked for below it.

A plain list
	One URL or path a line, as *wget -i* takes and *find -type f* prints.

A Pooch registry
	_NAME_ _SUM_ [_URL_] on each line.

An ENA file report
	Each run's *fastq* files, or else its *submitted*, *sra* or *bam* ones, by
	HTTPS. A base takes the host's place.

A GDC manifest
	Files appear as _ID_/_FILENAME_. They come from _BASE_/_ID_ if the base is a
	web URL, and otherwise from _BASE_/_ID_/_FILENAME_.

# COLUMNS

```
path,url,size,sha256
ref/genome.fa,https://data.example.org/genome.fa,3145728
inputs/grid.nc,/lustre/archive/grid-v2.nc
```

_path_ (or _filepath_, _destination_, _filename_, _file_, _target_, _name_)
	Where the file appears, relative to the mount's root. With no _url_ column,
	also its source.

_url_ (or _uri_, _source_, _location_, _link_, _download\_url_)
	Its source.

_bytes_ (or _filesize_, _size_, _length_)
	Optional: its size, in digits.

_md5_, _sha1_, _sha256_, _sha512_ (or _checksum_, _hash_, _digest_, _file\_hash_)
	Optional: its checksum.

The header or first row decides whether tabs, commas, semicolons or spaces
separate the fields. A field that holds the separator goes between double
quotes. *NA* and *-* stand for no value.

Under a header, the columns may come in any order, and others are ignored. Of
several for one thing, the first above that holds a fitting value is used. A
caption may stand above the header. Without a header, the path comes before the
source.

# CHECKSUMS

MD5, SHA-1, SHA-224, SHA-256, SHA-384 and SHA-512 are checked, in hexadecimal or
base64, with or without a label such as *md5:*. The file is then fetched whole
and checked before a job gets its first byte. Of several checksums, the
strongest counts. The mount warns of a file whose only one is not checked.

# SYNTAX

Empty rows, lines that start with *#*, CRLF and a byte-order mark are accepted.

An empty file, one of another kind, a malformed field, and a path that leaves
the mount or has two sources stop the mount. A list may have 1 GiB, 16 KiB a line
and 512 columns. It cannot be a pipe, since a recovery reads it again.

# SEE ALSO

*stagefs*(1), *sha256sum*(1)
