cli_sources = files(
  'main.c',
  'options.c',
  'settings.c',
  'meter.c',
  'bench.c',
  'report.c',
  'inquiry.c',
  'metrics.c',
  'pending.c',
  'set.c',
  'status.c',
  'rules.c',
  'unpack.c',
)
cli_deps = [daemon, bench]
