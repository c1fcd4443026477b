cache_sources = files(
  'audit.c',
  'body.c',
  'changes.c',
  'commit.c',
  'entry.c',
  'invariant.c',
  'journal.c',
  'names.c',
  'open.c',
  'packing.c',
  'records.c',
  'removal.c',
  'store.c',
  'subsets.c',
  'transition.c',
)

subdir('input')

cache = declare_dependency(
  link_with: static_library('cache', cache_sources, dependencies: [util, lmdb]),
  dependencies: [util, lmdb])
