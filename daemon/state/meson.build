daemon_sources += files('home.c', 'inspect.c', 'rescued.c', 'reserve.c', 'state.c')
