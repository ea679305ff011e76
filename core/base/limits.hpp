#pragma once

#include <shardwright/limits.hpp>
