#pragma once

#include <shardwright/checked.hpp>
