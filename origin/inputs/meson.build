origin_sources += files(
  'cells.c',
  'checksum.c',
  'foreign.c',
  'header.c',
  'inputs.c',
  'list.c',
  'manifest.c',
  'row.c',
  'source.c',
  'sums.c',
  'table.c',
)
