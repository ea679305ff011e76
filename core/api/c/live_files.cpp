// How shardwright.torch saves a live model, and reads into one.
#include "api/c/binding.hpp"
#include "api/c/guard.hpp"
#include "api/c/handles.hpp"
#include "api/cpp/live_saving.hpp"
#include "base/parse.hpp"

using namespace shardwright;
using namespace shardwright::capi;

namespace {

/// The processes of a framework, which carries the messages.
class LentWorld final : public World {
 public:
  LentWorld(std::size_t processes, std::size_t process, sw_exchange carry)
      : processes_(processes), process_(process), carry_(carry) {}

  std::size_t processes() const override { return processes_; }
  std::size_t process() const override { return process_; }

  std::vector<std::string> exchange(std::vector<std::string> messages) override {
    std::string joined;
    std::vector<std::int64_t> sizes;
    for (const std::string& message : messages) {
      joined += message;
      sizes.push_back(std::ssize(message));
    }
    // Once one exchange has failed, the others may be at any step.
    const char* incoming = is_broken_ ? nullptr : carry_(joined.data(), sizes.data());
    is_broken_ = incoming == nullptr;
    if (is_broken_) throw Error("the other processes cannot be reached");
    for (std::size_t p = 0; p < processes_; incoming += sizes[p++])
      messages[p].assign(incoming, static_cast<std::size_t>(sizes[p]));
    return messages;
  }

 private:
  std::size_t processes_;
  std::size_t process_;
  sw_exchange carry_;
  bool is_broken_ = false;
};

}  // namespace

sw_error* sw_internal_live_save(const sw_host* host, const sw_job* job, const char* request, size_t processes,
                                size_t process, sw_exchange exchange, sw_fetch fetch) {
  return guarded([&] {
    const Data asked = parse_json(given(request, "request"), "the request");
    const auto read = [&, ask = given(fetch, "fetch")](std::size_t tensor, std::int64_t at, std::span<std::byte> out) {
      if (ask(tensor, at, out.data(), out.size()) == 0)
        throw Error("cannot copy " + asked["tensors"].as_list().at(tensor).text("name") + " from its device");
    };
    save_live(*given(host, "host")->host, given(job, "job")->job, asked,
              std::make_unique<LentWorld>(processes, process, given(exchange, "exchange")), read);
  });
}

sw_error* sw_internal_files_among(const sw_host* host, const char* folder, const char* names, char** json) {
  return guarded([&] {
    char*& made = result(json, "json");
    const Location place = typed_location(given(host, "host")->host->registry(), given(folder, "folder"));
    std::vector<std::string> found = parse_json(given(names, "names"), "`names`").as_texts();
    std::erase_if(found, [&](const std::string& name) { return !exists(place / name); });
    made = text_of(found);
  });
}

sw_error* sw_internal_held_create(const sw_live* live, const sw_job* job, sw_merged** merged) {
  return guarded([&] {
    sw_merged*& made = result(merged, "merged");
    made = new sw_merged{given(live, "live")->host, {*live->host, given(job, "job")->job, live->model.held()}};
  });
}

void sw_internal_held_destroy(sw_merged* merged) { delete merged; }
