cli_sources = files(
  'main.c',
  'meter.c',
)
cli_deps = [fs, bench]
