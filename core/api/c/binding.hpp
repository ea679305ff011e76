// What the Python package needs besides shardwright.h. The two are installed together, so this is no promise.
#pragma once

#include <shardwright/shardwright.h>

extern "C" {

/* Every command and its options. */
SW_API sw_error* sw_internal_commands(const sw_host* host, char** json);

/* Gives the host a tokenizer: see asking_tokenizer.hpp. An answer must stay valid until the next question. */
SW_API sw_error* sw_internal_tokenizer(sw_host* host, const char* (*answer)(const char* request));

struct sw_memory;
/* Memory that can be lent to other libraries through DLPack. It is freed when it is destroyed and all are done. */
SW_API sw_error* sw_internal_memory_create(size_t bytes, sw_memory** memory, void** data);
SW_API void sw_internal_memory_destroy(sw_memory* memory);
/* Gives a DLManagedTensorVersioned, or if `versioned` is 0 a DLManagedTensor. `code` and `bits` are DLPack's. */
SW_API sw_error* sw_internal_memory_lend(const sw_memory* memory, int code, int bits, const int64_t* shape, size_t dims,
                                         int versioned, void** tensor);
}
