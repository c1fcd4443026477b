cli_sources = files(
  'main.c',
  'options.c',
  'settings.c',
  'meter.c',
)
cli_deps = [daemon, bench]
