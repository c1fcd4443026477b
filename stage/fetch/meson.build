stage_sources += files(
  'claim.c',
  'data.c',
  'fetcher.c',
  'query.c',
  'revalidate.c',
)
