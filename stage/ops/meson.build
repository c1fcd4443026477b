stage_sources += files(
  'access.c',
  'attributes.c',
  'io.c',
  'lookup.c',
  'mount.c',
  'names.c',
  'open.c',
  'readdir.c',
  'xattrs.c',
)
