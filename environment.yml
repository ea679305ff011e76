# For systems other than Debian and Ubuntu:  micromamba create -f environment.yml
name: shardwright
channels:
  - conda-forge
dependencies:
  - cxx-compiler
  - meson
  - ninja
  - pkg-config
  - libboost-headers
  - tomlplusplus
  - fmt
  - rapidjson
  - utfcpp
  - eigen
  - cli11
  - xxhash
  - yaml-cpp
  - zlib
  - libdeflate
  - openblas
  - libcurl
  - openssl
  - pugixml
  - liburing
