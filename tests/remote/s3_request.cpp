// s3_request BUCKET KEY [NAME VALUE]...: prints the GET that the environment leads to, and sends nothing.
#include <iostream>

#include "../../plugins/storage/s3/signing.hpp"

int main(int count, char** words) try {
  using namespace shardwright::s3;
  Request request{.place = {words[1], words[2]}};
  for (int word = 3; word + 1 < count; word += 2) request.query[words[word]] = words[word + 1];
  const Profile profile = read_profile();
  const auto sent = signed_request(request, sha256_of(""), settings_of(profile), find_keys(profile));
  std::cout << "url: " << sent.url << '\n';
  for (const auto* headers : {&sent.headers, &sent.credentials}) {
    for (const auto& [name, value] : *headers) std::cout << name << ": " << value << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
