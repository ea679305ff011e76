#include "formats/arguments.hpp"
