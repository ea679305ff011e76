fuzz_sources = files('main.cpp', 'targets.cpp')
executable('replay', fuzz_sources, dependencies: [shardwright_dep, xxhash], cpp_args: test_folders)

# Only the build that `./dev fuzz` instruments can link libFuzzer.
if '-fsanitize=fuzzer-no-link' in get_option('cpp_args')
  executable(
    'fuzz',
    fuzz_sources,
    dependencies: [shardwright_dep, xxhash],
    cpp_args: [test_folders, '-DWITH_LIBFUZZER'],
    link_args: '-fsanitize=fuzzer',
    export_dynamic: true,
  )
endif
