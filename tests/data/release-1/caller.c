/* A C program of the first release. It calls every function of shardwright.h. */
#include <shardwright/shardwright.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(sw_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", sw_error_message(error));
  exit(1);
}

static void on_progress(void* user, const char* task, int64_t done_bytes, int64_t total_bytes) {
  if (*task != 0 && done_bytes == total_bytes) *(int64_t*)user = done_bytes;
}

int main(void) {
  sw_job* job;
  sw_host* host;
  sw_monitor* monitor;
  sw_shards* shards;
  char* json;
  int64_t done = 0, ranks = 0;
  check(sw_job_create(NULL, "{\"model\": \"llama\", \"mesh\": {\"tp\": 2}, \"output\": {\"path\": \"from_c\"}}", &job));
  check(sw_host_create(job, &host));
  check(sw_monitor_create(on_progress, NULL, &done, &monitor));
  check(sw_run(host, job, "split", monitor, &json));
  printf("%d %d %ld\n", *sw_version() != 0, strstr(json, "\"ok\":true") != NULL, (long)done);
  sw_text_destroy(json);

  float shard[3 * 8], whole[6 * 8] = {0};
  sw_buffer table = {"model.embed_tokens.weight", shard, 0};
  check(sw_shards_create(host, job, &shards));
  check(sw_shards_ranks(shards, &ranks));
  check(sw_shards_list(shards, 1, &json));
  check(sw_shards_bytes(shards, table.name, 1, &table.bytes));
  check(sw_shards_load(shards, 1, &table, 1, NULL));
  check(sw_shards_join(shards, 1, &table, whole, sizeof whole));
  whole[3 * 8 + 1] = -1;
  check(sw_shards_cut(shards, 1, whole, sizeof whole, &table));
  printf("%ld %d %g %g\n", (long)ranks, strstr(json, "\"global_shape\":[6,8]") != NULL, shard[0], shard[1]);
  sw_text_destroy(json);

  sw_error* incomplete = sw_shards_save(shards, 1, &table, 1, "saved", "step 1", NULL);
  sw_monitor_cancel(monitor);
  sw_error* cancelled = sw_run(host, job, "check", monitor, NULL);
  printf("%d %d\n", sw_error_code(incomplete), sw_error_code(cancelled));
  sw_error_destroy(incomplete);
  sw_error_destroy(cancelled);
  sw_shards_destroy(shards);
  sw_monitor_destroy(monitor);
  sw_host_destroy(host);
  sw_job_destroy(job);
  return 0;
}
