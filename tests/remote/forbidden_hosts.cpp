// Prints those of its arguments that the HTTP layer would never contact. It opens no socket.
#include <cstdio>
#include <span>

#include "../../plugins/storage/http/url.hpp"

int main(int count, char** arguments) {
  for (const char* host : std::span(arguments, count).subspan(1)) {
    if (shardwright::http::is_metadata_address(host)) std::puts(host);
  }
}
