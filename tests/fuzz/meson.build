# `./dev fuzz` instruments everything for libFuzzer. Any other build gets a program that replays files.
with_libfuzzer = '-fsanitize=fuzzer-no-link' in get_option('cpp_args')
executable(
  'fuzz',
  files('main.cpp', 'targets.cpp'),
  dependencies: [shardwright_dep, xxhash],
  cpp_args: [test_folders, with_libfuzzer ? ['-DWITH_LIBFUZZER'] : []],
  link_args: with_libfuzzer ? ['-fsanitize=fuzzer'] : [],
  export_dynamic: true,
)
