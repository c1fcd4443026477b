daemon_sources += files('home.c', 'inspect.c', 'state.c')
