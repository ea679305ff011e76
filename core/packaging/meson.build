# What an installed copy has besides its binaries. No file in it names its own place, so it can be moved.
places = {'version': meson.project_version(), 'lib_to_include': lib_to_include}
configure_file(input: 'shardwright.pc.in', output: '@BASENAME@', configuration: places, install_dir: folders['lib'] / 'pkgconfig')
foreach name : ['ShardwrightConfig.cmake.in', 'ShardwrightConfigVersion.cmake.in']
  configure_file(input: name, output: '@BASENAME@', configuration: places, install_dir: folders['lib'] / 'cmake/Shardwright')
endforeach

install_subdir('../../include/shardwright', install_dir: folders['include'])
install_subdir('../../docs', install_dir: folders['data'] / 'shardwright')
foreach name : ['gpus', 'runs', 'stacks']
  install_subdir('../../configs' / name, install_dir: folders['data'] / 'shardwright')
endforeach
install_data('../../CHANGELOG.md', '../../LICENSE', install_dir: folders['data'] / 'shardwright')

if get_option('wheel')
  install_subdir('../api/python/shardwright', install_dir: python.get_install_dir(), exclude_directories: '__pycache__')
endif
