cache_sources = files('body.c', 'entry.c', 'names.c', 'packing.c', 'store.c')

cache = declare_dependency(
  link_with: static_library('cache', cache_sources, dependencies: [util, lmdb]),
  dependencies: [util, lmdb])
