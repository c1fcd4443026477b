stage_sources += files(
  'claim.c',
  'data.c',
  'fetcher.c',
  'held.c',
  'query.c',
  'recent.c',
  'revalidate.c',
  'scan.c',
  'sequence.c',
  'verify.c',
)
