subdir('origin')
subdir('rules')

stage = declare_dependency(dependencies: [cache, origin, rules])
