subdir('origin')
subdir('rules')

stage_sources = files(
  'attributes.c',
  'barrier.c',
  'call.c',
  'conflict.c',
  'entries.c',
  'fetch.c',
  'file.c',
  'flight.c',
  'heap.c',
  'inspect.c',
  'io.c',
  'kernel.c',
  'landing.c',
  'learn.c',
  'lookup.c',
  'marker.c',
  'names.c',
  'node.c',
  'pack.c',
  'passthrough.c',
  'pending.c',
  'perform.c',
  'plan.c',
  'query.c',
  'readdir.c',
  'recover.c',
  'report.c',
  'schedule.c',
  'snapshot.c',
  'space.c',
  'stage.c',
  'task.c',
)
stage_deps = [cache, origin, rules]

stage = declare_dependency(
  link_with: static_library('stage', stage_sources, dependencies: stage_deps),
  dependencies: stage_deps)
