# The calls that the simulation takes over. The product's own code is linked unchanged.
sim_wrapped = '''
  clock_gettime getrandom gethostname geteuid getpid kill process_read log_at
  pthread_create pthread_detach pthread_setname_np pthread_sigmask
  pthread_mutex_lock pthread_mutex_unlock
  pthread_rwlock_rdlock pthread_rwlock_wrlock pthread_rwlock_unlock
  pthread_cond_wait pthread_cond_timedwait pthread_cond_signal pthread_cond_broadcast
  sem_wait sem_post
  memfd_create open64 openat64 close closedir pread64 pwrite64 ftruncate64 fallocate64 unlinkat fstatvfs64
  renameat mdb_txn_begin mdb_txn_commit mdb_txn_abort mdb_env_close
'''.split()

sim_link_args = []
foreach name : sim_wrapped
  sim_link_args += '-Wl,--wrap=' + name
endforeach

sim_sources = files(
  'audit.c',
  'content.c',
  'crowd.c',
  'delivery.c',
  'grower.c',
  'kernel.c',
  'main.c',
  'model.c',
  'order.c',
  'origin.c',
  'origin_burst.c',
  'origin_edit.c',
  'origin_fallback.c',
  'origin_read.c',
  'report.c',
  'rival.c',
  'scanner.c',
  'scenario.c',
  'sharer.c',
  'shown.c',
  'store.c',
  'system.c',
  'threads.c',
  'worker.c',
  'worker_files.c',
  'worker_jobs.c',
)

# There is one real thread, so ThreadSanitizer would have nothing to find.
if archive.found() and get_option('b_sanitize') != 'thread'
  sim = executable('sim', sim_sources, dependencies: stage, link_args: sim_link_args)
  sim_seeds = get_option('b_sanitize') == 'none' ? ['--seeds=150', '--counts'] : ['--seeds=20']
  test('sim', sim, args: sim_seeds, timeout: 300, suite: 'sim')
  test('sim_repeats', sim, args: ['--seeds=10', '--twice'], timeout: 300, suite: 'sim')
endif
