stage_sources += files(
  'evict.c',
  'share.c',
  'space.c',
  'sweep.c',
)
