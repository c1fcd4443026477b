config.set('METER_FUSE_API', fuse.version().version_compare('>= 3.12') ? 312 : 35)

bench_sources = files(
  'child.c',
  'gate.c',
  'meter.c',
  'nfs.c',
  'referee.c',
  'storm.c',
  'trees.c',
  'trial.c',
  'trial_print.c',
)
bench_deps = [util, rules, fuse]

bench = declare_dependency(
  link_with: static_library('bench', bench_sources, dependencies: bench_deps),
  dependencies: bench_deps)

executable('storm', 'storm_main.c', dependencies: bench)
