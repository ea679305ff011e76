// A trainer's stored arguments: which are understood, and what they say of the config.
#pragma once
