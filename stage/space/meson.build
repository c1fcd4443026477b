stage_sources += files(
  'evict.c',
  'share.c',
  'space.c',
  'streams.c',
  'sweep.c',
)
