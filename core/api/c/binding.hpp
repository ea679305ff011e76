// What the Python package needs besides shardwright.h. The two are installed together, so this is no promise.
#pragma once

#include <shardwright/shardwright.h>

extern "C" {

/* Every command and its options. */
SW_API sw_error* sw_internal_commands(const sw_host* host, char** json);

/* Gives the host a tokenizer: see asking_tokenizer.hpp. An answer must stay valid until the next question. */
SW_API sw_error* sw_internal_tokenizer(sw_host* host, const char* (*answer)(const char* request));

/* Calls `work`. The monitor can stop what that asks of the library on this thread, while it waits for a storage. */
SW_API sw_error* sw_internal_stoppable(sw_monitor* monitor, void (*work)());
/* Those of a list of `names` that are in a folder of any storage. */
SW_API sw_error* sw_internal_files_among(const sw_host* host, const char* folder, const char* names, char** json);
/* As sw_merged_read for each of `parts`, verifying later. `counts` says how many of the `ranges` each takes. */
SW_API sw_error* sw_internal_merged_read_parts(const sw_merged* merged, const sw_buffer* parts, size_t count,
                                               const sw_range* ranges, const size_t* counts);

struct sw_live;
/* A model in a framework's memory. live_model.hpp says what the JSON holds. */
SW_API sw_error* sw_internal_live_create(const sw_host* host, const sw_job* job, const char* held, sw_live** live);
SW_API void sw_internal_live_destroy(sw_live* live);
SW_API sw_error* sw_internal_live_describe(const sw_live* live, char** json);
SW_API sw_error* sw_internal_live_trace(const sw_live* live, const char* request, char** json);
SW_API sw_error* sw_internal_regions(const char* request, char** json);

/* Sends each process its `sizes` bytes of `outgoing`, and gives what they sent in the same way; null if it fails. */
using sw_exchange = const char* (*)(const char* outgoing, int64_t* sizes);
/* Copies bytes of this process's shard of a tensor to `out`. It gives 0 if it fails. */
using sw_fetch = int (*)(size_t tensor, int64_t offset, void* out, size_t bytes);
/* All processes call it together. live_saving.hpp says what the JSON holds. */
SW_API sw_error* sw_internal_live_save(const sw_host* host, const sw_job* job, const char* request, size_t processes,
                                       size_t process, sw_exchange exchange, sw_fetch fetch);
/* The job's model, to be read into a live one. */
SW_API sw_error* sw_internal_held_create(const sw_live* live, const sw_job* job, sw_merged** merged);
SW_API void sw_internal_held_destroy(sw_merged* merged);

struct sw_memory;
/* Memory that can be lent to other libraries through DLPack. It is freed when it is destroyed and all are done. */
SW_API sw_error* sw_internal_memory_create(size_t bytes, sw_memory** memory, void** data);
SW_API void sw_internal_memory_destroy(sw_memory* memory);
/* Gives a DLManagedTensorVersioned, or if `versioned` is 0 a DLManagedTensor. `code` and `bits` are DLPack's. */
SW_API sw_error* sw_internal_memory_lend(const sw_memory* memory, int code, int bits, const int64_t* shape, size_t dims,
                                         int versioned, void** tensor);
}
