/* Splits the checkpoint in ./model, then loads one shard of another layout from the result. */
#include <shardwright/shardwright.h>
#include <stdio.h>
#include <stdlib.h>

static void check(sw_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", sw_error_message(error));
  sw_error_destroy(error);
  exit(2);
}

static void show(void* user, const char* task, int64_t done_bytes, int64_t total_bytes) {
  (void)user;
  if (done_bytes == total_bytes) printf("finished %s\n", task);
}

int main(void) {
  sw_host* host = NULL;
  sw_monitor* monitor = NULL;
  sw_job* split = NULL;
  check(sw_host_create(NULL, &host));
  check(sw_monitor_create(show, NULL, NULL, &monitor));
  check(
      sw_job_create(NULL, "{\"model\": \"model\", \"mesh\": {\"tp\": 2}, \"output\": {\"path\": \"out/c\"}}", &split));
  check(sw_run(host, split, "split", monitor, NULL));

  sw_job* three = NULL;
  sw_shards* shards = NULL;
  sw_buffer table = {"transformer.wte.weight", NULL, 0};
  check(sw_job_create(NULL, "{\"model\": \"out/c\", \"mesh\": {\"tp\": 3}}", &three));
  check(sw_shards_create(host, three, &shards));
  check(sw_shards_bytes(shards, table.name, 1, &table.bytes));
  table.data = malloc(table.bytes);
  check(sw_shards_load(shards, 1, &table, 1, monitor));
  printf("rank 1 of 3 holds %zu bytes of %s\n", table.bytes, table.name);

  free(table.data);
  sw_shards_destroy(shards);
  sw_job_destroy(three);
  sw_job_destroy(split);
  sw_monitor_destroy(monitor);
  sw_host_destroy(host);
  return 0;
}
