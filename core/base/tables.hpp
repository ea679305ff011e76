#pragma once

#include <shardwright/tables.hpp>
