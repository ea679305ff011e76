// Marks what the core library exports. Everything else in it is hidden.
#pragma once

#define SHARDWRIGHT_API __attribute__((visibility("default")))
