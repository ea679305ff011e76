#pragma once

#include <shardwright/text.hpp>
