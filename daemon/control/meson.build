daemon_sources += files('advice.c', 'control.c', 'outcome.c', 'writers.c')
