daemon_sources += files('advice.c', 'control.c', 'outcome.c', 'public.c', 'writers.c')
