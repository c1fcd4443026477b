stage_sources += files(
  'claim.c',
  'data.c',
  'fetcher.c',
  'held.c',
  'query.c',
  'revalidate.c',
  'verify.c',
)
