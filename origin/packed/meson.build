origin_sources += files(
  'batch.c',
  'change.c',
  'closing.c',
  'copy.c',
  'draft.c',
  'folder.c',
  'ordinary.c',
  'packed.c',
  'read.c',
  'readers.c',
  'way.c',
)
