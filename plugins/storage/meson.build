# Each storage is a small plugin, and a lazy library with this one linked in. So local jobs never load libcurl.
libcurl = dependency('libcurl', version: '>=7.80', include_type: 'system')
http = static_library(
  'http',
  files(
    'http/block_cache.cpp',
    'http/client.cpp',
    'http/connection.cpp',
    'http/message.cpp',
    'http/pool.cpp',
    'http/reader.cpp',
    'http/trust.cpp',
    'http/url.cpp',
  ),
  include_directories: public_headers,
  dependencies: libcurl,
  gnu_symbol_visibility: 'hidden',
)
http_dep = declare_dependency(link_with: http, dependencies: [shardwright_dep, libcurl, dependency('threads')])

subdir('hub')
subdir('s3')
