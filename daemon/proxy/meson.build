daemon_sources += files('calls.c', 'filter.c', 'proxy.c')
