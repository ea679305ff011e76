#pragma once

#include <shardwright/work.hpp>
