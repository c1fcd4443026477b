fuzz_targets = {'rules': rules, 'manifest': origin, 'pack': origin, 'control': daemon}
if have_remote
  fuzz_targets += {'listing': origin}
endif

# They need clang and its instrumentation in every object: see fuzz/run.
foreach name, module : fuzz_targets
  executable(name, name + '.c', dependencies: [module, origin], link_args: '-fsanitize=fuzzer',
    build_by_default: false)
endforeach
