origin_sources += files(
  'acl.c',
  'attrs.c',
  'change.c',
  'copy.c',
  'dir.c',
  'lookup.c',
  'move.c',
  'nfs4_acl.c',
  'read.c',
  'sync.c',
  'user.c',
  'write.c',
)
