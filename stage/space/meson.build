stage_sources += files(
  'evict.c',
  'space.c',
  'sweep.c',
)
