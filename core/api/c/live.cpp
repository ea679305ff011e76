// What shardwright.torch asks of the host.
#include "api/c/binding.hpp"
#include "api/c/guard.hpp"
#include "api/c/handles.hpp"
#include "api/cpp/live_model.hpp"
#include "base/parse.hpp"

using namespace shardwright;
using namespace shardwright::capi;

namespace {

Data request_from(const char* json) { return parse_json(given(json, "request"), "the request"); }

}  // namespace

sw_error* sw_internal_live_create(const sw_host* host, const sw_job* job, const char* held, sw_live** live) {
  return guarded([&] {
    sw_live*& made = result(live, "live");
    made = new sw_live{given(host, "host")->host, {*host->host, given(job, "job")->job, request_from(held)}};
  });
}

void sw_internal_live_destroy(sw_live* live) { delete live; }

sw_error* sw_internal_live_describe(const sw_live* live, char** json) {
  return guarded([&] { *given(json, "json") = text_of(given(live, "live")->model.description()); });
}

sw_error* sw_internal_live_trace(const sw_live* live, const char* request, char** json) {
  return guarded([&] { *given(json, "json") = text_of(given(live, "live")->model.traced(request_from(request))); });
}

sw_error* sw_internal_regions(const char* request, char** json) {
  return guarded([&] { *given(json, "json") = text_of(regions_for(request_from(request))); });
}
