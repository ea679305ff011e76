// One commit of a repository on the Hub, and the requests that read it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <shardwright/data.hpp>
#include <string>

#include "../http/client.hpp"
#include "account.hpp"
#include "address.hpp"

namespace shardwright::hub {

struct Entry {
  bool is_folder = false;
  std::int64_t size_bytes = 0;
  /// What the listing gives as a large file's SHA-256, if anything.
  std::string hash{};
};

/// Any thread may call it.
class Repository {
 public:
  /// By their paths below the top folder, which is "".
  using Entries = std::map<std::string, Entry>;

  /// Finds the commit that the revision names now, and lists it.
  Repository(Address address, Account account);

  const Address& address() const { return address_; }
  const std::string& commit() const { return commit_; }
  const Entries& entries() const { return entries_; }
  const std::shared_ptr<const http::Client>& client() const { return client_; }

  /// A GET of a file's bytes. The Hub limits how often it is asked where they are, so its answer is kept.
  http::Request download(const std::string& file) const;
  /// Whether the reply to that says that the address has expired. The next download then asks for a new one.
  bool has_expired(const std::string& file, const http::Reply& reply) const;
  Error refusal(const std::string& file, const http::Reply& reply) const;

 private:
  /// Where one file's bytes are.
  struct Whereabouts {
    std::mutex mutex;
    std::string url;
    std::string linked_etag;
  };
  struct Known {
    std::mutex mutex;
    std::map<std::string, Whereabouts> files;
  };

  http::Request request_for(const std::string& url) const;
  std::string api_url(const std::string& below) const;
  std::string resolve_url(const std::string& file) const;
  http::Reply get(const std::string& url) const;
  Data json_in(const http::Reply& reply) const;
  Error nonsense(const http::Reply& reply, const std::string& what) const;

  std::string find_commit() const;
  void list(const std::string& folder);
  void add(const Data& listed, const http::Reply& reply);

  Whereabouts& whereabouts(const std::string& file) const;
  void resolve(const std::string& file, Whereabouts& found) const;
  void require_as_listed(const std::string& file, const http::Reply& reply, Whereabouts& found) const;

  Address address_;
  Account account_;
  std::shared_ptr<const http::Client> client_;
  std::string commit_;
  Entries entries_{{"", {.is_folder = true}}};
  http::PerProcess<Known> known_;
};

}  // namespace shardwright::hub
