config.set('METER_FUSE_API', fuse.version().version_compare('>= 3.12') ? 312 : 35)

bench_sources = files(
  'gate.c',
  'meter.c',
  'options.c',
  'referee.c',
)
bench_deps = [util, fuse]

bench = declare_dependency(
  link_with: static_library('bench', bench_sources, dependencies: bench_deps),
  dependencies: bench_deps)
