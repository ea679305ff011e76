/* Shardwright for C, and for languages that call C.
 *
 * Handles are opaque, and each create has its destroy, which accepts NULL. A function that can fail returns NULL on
 * success, and otherwise an error that the caller destroys. No exception escapes. Text is UTF-8. Settings and results
 * are JSON, with the keys of a job file and of `--json`. Several threads may use hosts, shards and merged
 * models at once. */
#ifndef SHARDWRIGHT_H
#define SHARDWRIGHT_H

#include <stddef.h>
#include <stdint.h>

#define SW_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sw_error sw_error;
typedef struct sw_job sw_job;
typedef struct sw_host sw_host;
typedef struct sw_monitor sw_monitor;
typedef struct sw_shards sw_shards;
typedef struct sw_merged sw_merged;

SW_API const char* sw_version(void);
/* Frees text that a function returned through a `char**`. */
SW_API void sw_text_destroy(char* text);

enum { SW_FAILED = 1, SW_CANCELLED = 2, SW_OUT_OF_MEMORY = 3 };
SW_API int sw_error_code(const sw_error* error);
/* Valid until the error is destroyed. */
SW_API const char* sw_error_message(const sw_error* error);
SW_API void sw_error_destroy(sw_error* error);

/* `file` is a job file and `settings` wins over it. Either may be NULL. */
SW_API sw_error* sw_job_create(const char* file, const char* settings, sw_job** job);
SW_API void sw_job_destroy(sw_job* job);

/* Loads the shipped plugins, and those that `job` asks for unless it is NULL. */
SW_API sw_error* sw_host_create(const sw_job* job, sw_host** host);
SW_API void sw_host_destroy(sw_host* host);

/* Watches long work, and can stop it. Either callback may be NULL; they come from any thread, one at a time.
 * Wherever a monitor is taken, NULL will do. */
typedef void (*sw_progress)(void* user, const char* task, int64_t done_bytes, int64_t total_bytes);
typedef void (*sw_note)(void* user, const char* text);
SW_API sw_error* sw_monitor_create(sw_progress progress, sw_note note, void* user, sw_monitor** monitor);
/* Makes all work under this monitor end with SW_CANCELLED. Safe in any thread, callback or signal handler. */
SW_API void sw_monitor_cancel(sw_monitor* monitor);
SW_API void sw_monitor_destroy(sw_monitor* monitor);

/* Runs a command, such as "split". The result has "ok", which is false if the answer is no. `json` may be NULL. */
SW_API sw_error* sw_run(const sw_host* host, const sw_job* job, const char* command, sw_monitor* monitor, char** json);

/* The job's model, cut as the job says: see shards.hpp. It keeps what it needs of the host and the job. */
SW_API sw_error* sw_shards_create(const sw_host* host, const sw_job* job, sw_shards** shards);
SW_API void sw_shards_destroy(sw_shards* shards);
SW_API sw_error* sw_shards_ranks(const sw_shards* shards, int64_t* ranks);
/* "account" and "notes", as in the result of a command that writes. */
SW_API sw_error* sw_shards_account(const sw_shards* shards, char** json);
/* For each tensor that the rank holds: "dtype", "shape", "bytes", "global_shape", "global_bytes" and "ranges". */
SW_API sw_error* sw_shards_list(const sw_shards* shards, int64_t rank, char** json);
SW_API sw_error* sw_shards_bytes(const sw_shards* shards, const char* name, int64_t rank, size_t* bytes);

/* A tensor in the caller's memory, dense and row-major. */
typedef struct sw_buffer {
  const char* name;
  void* data;
  size_t bytes;
} sw_buffer;

SW_API sw_error* sw_shards_load(const sw_shards* shards, int64_t rank, const sw_buffer* buffers, size_t count,
                                sw_monitor* monitor);
SW_API sw_error* sw_shards_save(const sw_shards* shards, int64_t rank, const sw_buffer* buffers, size_t count,
                                const char* folder, const char* tag, sw_monitor* monitor);
/* Copies a rank's shard of the tensor that `shard` names out of the whole tensor, or into it. */
SW_API sw_error* sw_shards_cut(const sw_shards* shards, int64_t rank, const void* whole, size_t whole_bytes,
                               const sw_buffer* shard);
SW_API sw_error* sw_shards_join(const sw_shards* shards, int64_t rank, const sw_buffer* shard, void* whole,
                                size_t whole_bytes);

/* The job's model as `merge` would write it: see merged.hpp. It keeps what it needs of the host and the job. */
SW_API sw_error* sw_merged_create(const sw_host* host, const sw_job* job, sw_merged** merged);
SW_API void sw_merged_destroy(sw_merged* merged);
/* "tensors", each with "dtype" and "shape"; "files", each with "bytes" and, if it is a local file as it stands, "path";
 * "account" and "notes". */
SW_API sw_error* sw_merged_list(const sw_merged* merged, char** json);

/* The indices from `begin` to before `end` of one dim. */
typedef struct sw_range {
  size_t dim;
  int64_t begin;
  int64_t end;
} sw_range;

enum { SW_VERIFY_NOW = 0, SW_VERIFY_LATER = 1 };
/* Reads part of the tensor that `part` names. A dim is whole if it has no range; if it has several, they ascend.
 * After SW_VERIFY_LATER, use no value until sw_merged_verify has succeeded. */
SW_API sw_error* sw_merged_read(const sw_merged* merged, const sw_buffer* part, const sw_range* ranges, size_t count,
                                int verifying);
SW_API sw_error* sw_merged_verify(const sw_merged* merged);
/* Reads the whole of the file that `file` names. */
SW_API sw_error* sw_merged_file(const sw_merged* merged, const sw_buffer* file);

/* The sides of a transfer are JSON, and can be sent to another process: see transfer.hpp. */
SW_API sw_error* sw_shards_side(const sw_shards* shards, char** side);
/* What `split` would write for the job. `model` is NULL, or a side whose model takes the place of the job's. */
SW_API sw_error* sw_side_of_job(const sw_host* host, const sw_job* job, const char* model, char** side);
/* `held` has "tensors", each with "dtype", "shape" and "regions", and perhaps "config" and "ties". */
SW_API sw_error* sw_side_arranged(const sw_host* host, const char* held, char** side);
/* "copies", "zeros", "dropped" and "kept". `options` is NULL, or has fields of TransferOptions. */
SW_API sw_error* sw_transfer_plan(const char* source, const char* target, const char* options, char** json);
/* Replaces each number by what a copy's "values" make of it. */
SW_API sw_error* sw_transfer_values(const char* values, double* numbers, size_t count);

#ifdef __cplusplus
}
#endif
#endif
