#include <atomic>
#include <cstring>
#include <shardwright/merged.hpp>
#include <shardwright/shards.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/work.hpp>

#include "api/c/binding.hpp"
#include "api/c/guard.hpp"
#include "api/c/handles.hpp"
#include "api/cpp/asking_tokenizer.hpp"
#include "base/account_text.hpp"
#include "base/parse.hpp"
#include "commands/describe.hpp"

using namespace shardwright;
using namespace shardwright::capi;

struct sw_monitor {
  sw_progress progress;
  sw_note note;
  void* user;
  std::atomic<bool> is_cancelled = false;
};

struct sw_shards {
  std::shared_ptr<const Host> host;
  Shards shards;
};

namespace {

/// Reporting this must not allocate.
sw_error* out_of_memory() {
  static sw_error error{SW_OUT_OF_MEMORY, "out of memory"};
  return &error;
}

Callbacks callbacks_of(sw_monitor* monitor) {
  Callbacks callbacks;
  if (monitor == nullptr) return callbacks;
  callbacks.cancelled = [monitor] { return monitor->is_cancelled.load(); };
  if (monitor->note != nullptr)
    callbacks.note = [monitor](const std::string& text) { monitor->note(monitor->user, text.c_str()); };
  if (monitor->progress != nullptr) {
    callbacks.progress = [monitor](const std::string& task, std::int64_t done, std::int64_t total) {
      monitor->progress(monitor->user, task.c_str(), done, total);
    };
  }
  return callbacks;
}

template <class Byte, class Void>
std::span<Byte> span_of(Void* data, std::size_t bytes) {
  return {static_cast<Byte*>(bytes == 0 ? data : given(data, "data")), bytes};
}

template <class Byte>
Buffers<Byte> buffers_of(const sw_buffer* buffers, std::size_t count) {
  Buffers<Byte> all;
  for (const sw_buffer& buffer : std::span(count == 0 ? buffers : given(buffers, "buffers"), count)) {
    if (!all.emplace(given(buffer.name, "name"), span_of<Byte>(buffer.data, buffer.bytes)).second)
      throw Error(std::string("two buffers are named ") + buffer.name);
  }
  return all;
}

Region region_of(const StateDict::Tensor& tensor, std::span<const sw_range> ranges) {
  Region region = whole(tensor.shape);
  for (const sw_range& range : ranges) {
    if (range.dim >= region.size()) throw Error(tensor.name + " has no dim " + std::to_string(range.dim));
    region[range.dim].clear();
  }
  for (const auto& [dim, begin, end] : ranges) {
    // One that is out of order stays as it is, to be refused.
    Ranges& so_far = region[dim];
    const bool ascends = begin >= (so_far.empty() ? 0 : so_far.back().end) && end >= begin;
    ascends ? append(so_far, {begin, end}) : so_far.push_back({begin, end});
  }
  return region;
}

}  // namespace

char* capi::text_of(const Data& data) {
  char* copy = strdup(data.json().c_str());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

sw_error* capi::current_error() noexcept try {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const Cancelled& problem) {
    return new sw_error{SW_CANCELLED, problem.what()};
  } catch (const std::exception& problem) {
    return new sw_error{SW_FAILED, problem.what()};
  } catch (...) {
    return new sw_error{SW_FAILED, "a plugin threw something that is no std::exception"};
  }
} catch (...) {
  return out_of_memory();
}

const char* sw_version() { return SHARDWRIGHT_VERSION; }
void sw_text_destroy(char* text) { std::free(text); }

sw_error* sw_internal_commands(const sw_host* host, char** json) {
  return guarded(
      [&] { *given(json, "json") = text_of(internal::describe_commands(given(host, "host")->host->registry())); });
}

sw_error* sw_internal_tokenizer(sw_host* host, const char* (*answer)(const char* request)) {
  return guarded([&] {
    AskingTokenizer::add_to(given(host, "host")->host->registry(),
                            [ask = given(answer, "answer")](const std::string& request) {
                              return std::string(given(ask(request.c_str()), "the tokenizer's answer"));
                            });
  });
}

int sw_error_code(const sw_error* error) { return error != nullptr ? error->code : 0; }
const char* sw_error_message(const sw_error* error) { return error != nullptr ? error->message.c_str() : ""; }

void sw_error_destroy(sw_error* error) {
  if (error != out_of_memory()) delete error;
}

sw_error* sw_job_create(const char* file, const char* settings, sw_job** job) {
  return guarded([&] {
    sw_job*& made = result(job, "job");
    Job built;
    if (file != nullptr) built.load(file);
    if (settings != nullptr) built.set(parse_json(settings, "`settings`"));
    made = new sw_job{built};
  });
}

void sw_job_destroy(sw_job* job) { delete job; }

sw_error* sw_host_create(const sw_job* job, sw_host** host) {
  return guarded([&] {
    sw_host*& made = result(host, "host");
    made = new sw_host{std::make_shared<Host>(job != nullptr ? job->job.host_options() : HostOptions{})};
  });
}

void sw_host_destroy(sw_host* host) { delete host; }

sw_error* sw_monitor_create(sw_progress progress, sw_note note, void* user, sw_monitor** monitor) {
  return guarded([&] {
    sw_monitor*& made = result(monitor, "monitor");
    made = new sw_monitor{progress, note, user};
  });
}

void sw_monitor_cancel(sw_monitor* monitor) {
  if (monitor != nullptr) monitor->is_cancelled = true;
}

void sw_monitor_destroy(sw_monitor* monitor) { delete monitor; }

sw_error* sw_internal_stoppable(sw_monitor* monitor, void (*work)()) {
  return guarded([&] {
    const Callbacks callbacks = callbacks_of(monitor);
    Work watched(1, callbacks);
    const CurrentWork current(&watched);
    given(work, "work")();
  });
}

sw_error* sw_run(const sw_host* host, const sw_job* job, const char* command, sw_monitor* monitor, char** json) {
  return guarded([&] {
    if (json != nullptr) *json = nullptr;
    Result outcome =
        given(job, "job")->job.run(*given(host, "host")->host, given(command, "command"), callbacks_of(monitor));
    outcome.data.set("ok", outcome.ok);
    if (json != nullptr) *json = text_of(outcome.data);
  });
}

sw_error* sw_shards_create(const sw_host* host, const sw_job* job, sw_shards** shards) {
  return guarded([&] {
    sw_shards*& made = result(shards, "shards");
    made = new sw_shards{given(host, "host")->host, {*host->host, given(job, "job")->job}};
  });
}

void sw_shards_destroy(sw_shards* shards) { delete shards; }

sw_error* sw_shards_ranks(const sw_shards* shards, int64_t* ranks) {
  return guarded([&] { *given(ranks, "ranks") = given(shards, "shards")->shards.plan().mesh.ranks(); });
}

sw_error* sw_shards_account(const sw_shards* shards, char** json) {
  return guarded([&] {
    char*& made = result(json, "json");
    const Shards& all = given(shards, "shards")->shards;
    made = text_of({{"account", to_data(all.account())}, {"notes", all.notes()}});
  });
}

sw_error* sw_shards_list(const sw_shards* shards, int64_t rank, char** json) {
  return guarded([&] {
    char*& made = result(json, "json");
    const Plan& plan = given(shards, "shards")->shards.plan();
    Data::Table held;
    for (const PlannedTensor& tensor : plan.tensors) {
      const std::optional<Region> region = plan.region(tensor, rank);
      if (!region) continue;
      held.emplace_back(tensor.name, Data{{"dtype", name_of(tensor.dtype)},
                                          {"shape", shape_of(*region)},
                                          {"bytes", bytes_of(tensor.dtype, count(*region))},
                                          {"global_shape", tensor.shape},
                                          {"global_bytes", bytes_of(tensor.dtype, count(tensor.shape))},
                                          {"ranges", to_data(*region)}});
    }
    made = text_of(std::move(held));
  });
}

sw_error* sw_shards_side(const sw_shards* shards, char** side) {
  return guarded([&] {
    char*& made = result(side, "side");
    made = text_of(to_data(given(shards, "shards")->shards.side()));
  });
}

sw_error* sw_shards_bytes(const sw_shards* shards, const char* name, int64_t rank, size_t* bytes) {
  return guarded([&] {
    const Shards& all = given(shards, "shards")->shards;
    const DType dtype = all.tensor(given(name, "name")).dtype;
    *given(bytes, "bytes") = static_cast<size_t>(bytes_of(dtype, count(all.region(name, rank))));
  });
}

sw_error* sw_shards_load(const sw_shards* shards, int64_t rank, const sw_buffer* buffers, size_t count,
                         sw_monitor* monitor) {
  return guarded([&] {
    given(shards, "shards")->shards.load(rank, buffers_of<std::byte>(buffers, count), callbacks_of(monitor));
  });
}

sw_error* sw_shards_save(const sw_shards* shards, int64_t rank, const sw_buffer* buffers, size_t count,
                         const char* folder, const char* tag, sw_monitor* monitor) {
  return guarded([&] {
    given(shards, "shards")
        ->shards.save(rank, buffers_of<const std::byte>(buffers, count), given(folder, "folder"), given(tag, "tag"),
                      callbacks_of(monitor));
  });
}

sw_error* sw_shards_cut(const sw_shards* shards, int64_t rank, const void* whole, size_t whole_bytes,
                        const sw_buffer* shard) {
  return guarded([&] {
    const auto [name, bytes] = *buffers_of<std::byte>(shard, 1).begin();
    given(shards, "shards")->shards.cut(name, rank, span_of<const std::byte>(whole, whole_bytes), bytes);
  });
}

sw_error* sw_shards_join(const sw_shards* shards, int64_t rank, const sw_buffer* shard, void* whole,
                         size_t whole_bytes) {
  return guarded([&] {
    const auto [name, bytes] = *buffers_of<const std::byte>(shard, 1).begin();
    given(shards, "shards")->shards.join(name, rank, bytes, span_of<std::byte>(whole, whole_bytes));
  });
}

sw_error* sw_merged_create(const sw_host* host, const sw_job* job, sw_merged** merged) {
  return guarded([&] {
    sw_merged*& made = result(merged, "merged");
    made = new sw_merged{given(host, "host")->host, {*host->host, given(job, "job")->job}};
  });
}

void sw_merged_destroy(sw_merged* merged) { delete merged; }

sw_error* sw_merged_list(const sw_merged* merged, char** json) {
  return guarded([&] {
    char*& made = result(json, "json");
    const StateDict& state = given(merged, "merged")->merged.state();
    Data::Table tensors;
    for (const StateDict::Tensor& tensor : state.tensors) {
      Data& header = tensors.emplace_back(tensor.name, Data{{"dtype", name_of(tensor.dtype)}}).second;
      header.set("shape", tensor.shape);
      if (tensor.is_training_state) header.set("is_training_state", true);
    }
    Data::Table files;
    for (const SideFile& side : state.files) {
      Data& file = files.emplace_back(side.name, Data{{"bytes", side.size_bytes}}).second;
      if (side.literal.empty() && side.source.is_local()) file.set("path", side.source.path().string());
    }
    made = text_of({{"tensors", std::move(tensors)},
                    {"files", std::move(files)},
                    {"account", to_data(state.account)},
                    {"notes", merged->merged.notes()}});
  });
}

sw_error* sw_merged_read(const sw_merged* merged, const sw_buffer* part, const sw_range* ranges, size_t count,
                         int verifying) {
  return guarded([&] {
    const Merged& all = given(merged, "merged")->merged;
    const auto [name, bytes] = *buffers_of<std::byte>(part, 1).begin();
    const Region region = region_of(all.tensor(name), {count == 0 ? ranges : given(ranges, "ranges"), count});
    all.read(name, region, bytes, verifying == SW_VERIFY_LATER ? Verifying::later : Verifying::now);
  });
}

sw_error* sw_internal_merged_read_parts(const sw_merged* merged, const sw_buffer* parts, size_t count,
                                        const sw_range* ranges, const size_t* counts) {
  return guarded([&] {
    const Merged& all = given(merged, "merged")->merged;
    std::vector<Merged::Part> wanted;
    for (std::size_t p = 0; p < count; ranges += counts[p++]) {
      const auto [name, bytes] = *buffers_of<std::byte>(parts + p, 1).begin();
      wanted.push_back({name, region_of(all.tensor(name), {ranges, counts[p]}), bytes});
    }
    all.read(wanted, Verifying::later);
  });
}

sw_error* sw_merged_verify(const sw_merged* merged) {
  return guarded([&] { given(merged, "merged")->merged.verify(); });
}

sw_error* sw_merged_file(const sw_merged* merged, const sw_buffer* file) {
  return guarded([&] {
    const auto [name, bytes] = *buffers_of<std::byte>(file, 1).begin();
    const std::string contents = given(merged, "merged")->merged.file(name);
    if (contents.size() != bytes.size())
      throw Error(name + " has " + std::to_string(contents.size()) + " bytes, and its buffer has another size");
    std::ranges::copy(std::as_bytes(std::span(contents)), bytes.begin());
  });
}
