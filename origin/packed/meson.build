origin_sources += files(
  'batch.c',
  'change.c',
  'copy.c',
  'draft.c',
  'folder.c',
  'ordinary.c',
  'packed.c',
  'read.c',
  'way.c',
)
