#include "trust.hpp"

#include <curl/curl.h>

#include <filesystem>

#include "environment.hpp"

namespace shardwright::http {

Trust find_trust(const std::vector<std::string>& variables, const std::string& configured) {
  std::vector<std::string> named;
  for (const std::string& variable : variables) named.push_back(environment(variable.c_str()));
  named.push_back(configured);
  for (const char* variable : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"})
    named.push_back(environment(variable));
  const std::string folder = environment("SSL_CERT_DIR");
  std::error_code unreadable;
  for (const std::string& path : named) {
    if (!path.empty()) return std::filesystem::is_directory(path, unreadable) ? Trust{"", path} : Trust{path, folder};
  }
  // A wheel's libcurl knows only where the system that built it keeps its bundle.
  for (const char* path : {curl_version_info(CURLVERSION_NOW)->cainfo, "/etc/ssl/certs/ca-certificates.crt",
                           "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (path != nullptr && std::filesystem::exists(path, unreadable)) return {path, folder};
  }
  return {"", folder.empty() ? "/etc/ssl/certs" : folder};
}

}  // namespace shardwright::http
