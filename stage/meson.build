stage_sources = files('control.c', 'inspect.c', 'journal.c', 'stage.c')
stage_deps = [cache, origin, rules]

# Each of these calls only those before it.
subdir('core')
subdir('inode')
subdir('space')
subdir('fetch')
subdir('flush')
subdir('ops')

stage = declare_dependency(
  link_with: static_library('stage', stage_sources, dependencies: stage_deps),
  dependencies: stage_deps)
