origin_sources += files(
  'acl.c',
  'attrs.c',
  'change.c',
  'dir.c',
  'lookup.c',
  'nfs4_acl.c',
  'read.c',
  'user.c',
  'write.c',
)
